from slimecp.agents.adapters import AnthropicAdapter

__all__ = ["AnthropicAdapter"]
