"""The store at which the members of a process group meet."""

import socket
from datetime import timedelta

import torch.distributed as dist

from slimecp.system.network import address_family


def open_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """Listens on a free port of `host` alone. By itself torch would listen on every interface."""
    listener = socket.socket(address_family(host))
    listener.bind((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
