from slimecp.plugins.agent.adapters import AnthropicAdapter, BaseAdapter, OpenAIAdapter

__all__ = ["AnthropicAdapter", "BaseAdapter", "OpenAIAdapter"]
