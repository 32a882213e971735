from slimecp.agents.adapters import OpenAIAdapter

__all__ = ["OpenAIAdapter"]
