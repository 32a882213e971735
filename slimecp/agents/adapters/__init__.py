"""Model APIs that an unmodified agent can call, served from the job's engines."""

from slimecp.agents.adapters.anthropic import AnthropicAdapter
from slimecp.agents.adapters.base import BaseAdapter
from slimecp.agents.adapters.openai import OpenAIAdapter

__all__ = ["AnthropicAdapter", "BaseAdapter", "OpenAIAdapter"]
