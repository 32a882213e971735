from slimecp.plugins.imports import load_function
from slimecp.plugins.state import SingletonMeta

__all__ = ["SingletonMeta", "load_function"]
