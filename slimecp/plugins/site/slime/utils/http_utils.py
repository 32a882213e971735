from slimecp.generation.http import get, post
from slimecp.plugins.library.hosts import (
    find_available_port,
    get_host_info,
    get_rollout_num_engines,
    init_http_client,
    is_port_available,
)

__all__ = [
    "find_available_port",
    "get",
    "get_host_info",
    "get_rollout_num_engines",
    "init_http_client",
    "is_port_available",
    "post",
]
