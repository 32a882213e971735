from slimecp.plugins.library.sampling import generate_streaming

__all__ = ["generate_streaming"]
