from slimecp.agents.adapters import AnthropicAdapter, BaseAdapter, OpenAIAdapter

__all__ = ["AnthropicAdapter", "BaseAdapter", "OpenAIAdapter"]
