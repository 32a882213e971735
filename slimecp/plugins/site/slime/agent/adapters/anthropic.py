from slimecp.plugins.agent.adapters import AnthropicAdapter

__all__ = ["AnthropicAdapter"]
