from slimecp.generation.state import SingletonMeta
from slimecp.hooks.imports import load_function
from slimecp.plugins.library.hosts import get_current_node_ip, get_free_port
from slimecp.plugins.library.metrics import group_by

__all__ = ["SingletonMeta", "get_current_node_ip", "get_free_port", "group_by", "load_function"]
