from slimecp.generation.http import get, post

__all__ = ["get", "post"]
