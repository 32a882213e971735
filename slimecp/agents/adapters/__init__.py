"""Model APIs that an unmodified agent can call, served from the job's engines."""

from slimecp.agents.adapters.base import BaseAdapter
from slimecp.agents.adapters.chat_completions import ChatCompletions
from slimecp.agents.adapters.messages import Messages
from slimecp.agents.adapters.responses import Responses

__all__ = ["AnthropicAdapter", "BaseAdapter", "OpenAIAdapter"]


class OpenAIAdapter(BaseAdapter):
    apis = (ChatCompletions, Responses)


class AnthropicAdapter(BaseAdapter):
    apis = (Messages,)
    counting_apis = (Messages,)
