"""Model APIs that an unmodified agent can call, served from the job's engines."""

from slimecp.plugins.agent.adapters.anthropic import AnthropicAdapter
from slimecp.plugins.agent.adapters.base import BaseAdapter
from slimecp.plugins.agent.adapters.openai import OpenAIAdapter

__all__ = ["AnthropicAdapter", "BaseAdapter", "OpenAIAdapter"]
