"""Addresses and ports, for plugins that start servers of their own."""

import itertools
import socket
import sys
from argparse import Namespace

import psutil

from slimecp.hooks.args import complete_args
from slimecp.system.network import LOOPBACK, PortReservation


def get_rollout_num_engines(args: Namespace) -> int:
    args = complete_args(args)
    if args.rollout_num_engines is not None:
        return int(args.rollout_num_engines)
    return max(1, args.rollout_num_gpus // (args.rollout_num_gpus_per_engine or 1)) if args.rollout_num_gpus else 0


def init_http_client(args: Namespace) -> None:
    """`post` needs no preparation: it opens a pool on each event loop that calls it."""


def is_port_available(port: int) -> bool:
    """On every interface. Nothing listens."""
    try:
        PortReservation("", port=port).release()
    except (OSError, OverflowError):
        return False
    return True


def find_available_port(base_port: int) -> int:
    return get_free_port(base_port + 1)


def get_free_port(start_port: int = 10000, consecutive: int = 1) -> int:
    for port in range(start_port, 2**16 - consecutive + 1):
        if all(map(is_port_available, range(port, port + consecutive))):
            return port
    raise OSError(f"there are no {consecutive} free ports in a row from {start_port} on")


def get_current_node_ip() -> str:
    """Ray's address for this node within a job, and else that of an interface."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return str(ray.util.get_node_ip_address()).strip("[]")
    addresses = itertools.chain.from_iterable(psutil.net_if_addrs().values())
    outward = (
        each.address for each in addresses if each.family == socket.AF_INET and not each.address.startswith("127.")
    )
    return next(outward, LOOPBACK)


def get_host_info() -> tuple[str, str]:
    return socket.gethostname(), get_current_node_ip()
