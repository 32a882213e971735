from slimecp.plugins.agent.adapters import OpenAIAdapter

__all__ = ["OpenAIAdapter"]
