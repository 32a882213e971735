"""Ports that cannot be lost to another process, and interfaces to bind to."""

import ipaddress
import os
import socket

import psutil

LOOPBACK = "127.0.0.1"


class PortReservation:
    """Consecutive ports, held from now until `release` for a server that will take a while to bind them.

    A bound socket keeps the kernel from handing its port to anyone else. As it never listens, a server that sets
    SO_REUSEADDR, as all of ours do, can still bind the same port.
    """

    def __init__(self, host: str, count: int = 1, port: int = 0) -> None:
        self._sockets: list[socket.socket] = []
        for attempts_left in reversed(range(1 if port else 100)):
            try:
                self.port = self._hold(host, port)
                for offset in range(1, count):
                    self._hold(host, self.port + offset)
                return
            except (OSError, OverflowError):
                self.release()
                if not attempts_left:
                    raise

    def _hold(self, host: str, port: int) -> int:
        holder = socket.socket(address_family(host))
        self._sockets.append(holder)
        holder.bind((host, port))
        # Set only after binding, so that our own bind fails on a port that another job has reserved.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])

    def release(self) -> None:
        while self._sockets:
            self._sockets.pop().close()


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def collective_interfaces(host: str) -> dict[str, str]:
    """Variables that make gloo, and on one node NCCL, use `host`. Left alone, gloo goes by the host name."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses) and not ipaddress.ip_address(host).is_loopback:
            return {"GLOO_SOCKET_IFNAME": name}
    return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if host.startswith("127.") else {}


def bypass_proxy(host: str) -> dict[str, str]:
    """Variables that add `host` to those which HTTP clients reach directly."""
    names = ("no_proxy", "NO_PROXY")
    listed = next(filter(None, map(os.environ.get, names)), "")
    return dict.fromkeys(names, listed if listed == "*" else f"{listed},{host}".lstrip(","))
