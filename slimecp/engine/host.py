"""The part of an engine that lives on its node: ports and the server process."""

import os
from pathlib import Path

from slimecp.engine.toolchain import engine_path, memory_saver_variables, missing_tools
from slimecp.errors import UsageError
from slimecp.system.network import PortReservation, bypass_proxy, collective_interfaces
from slimecp.system.process import ServerProcess

# HTTP, NCCL, the rendezvous, and the ports after it that SGLang takes for data-parallel attention.
_PORTS_PER_SERVER = 17


class EngineHost:
    """Runs servers on this node, by name. On a cluster it is reached through an actor."""

    def __init__(self) -> None:
        self._ports: dict[str, PortReservation] = {}
        self._servers: dict[str, ServerProcess] = {}

    def check_toolchain(self, host: str) -> None:
        """Raises `UsageError` if this node lacks what an engine needs on a GPU."""
        if missing := list(missing_tools(os.environ | {"PATH": engine_path()})):
            listed = "".join(f"\n  - {tool.problem}: {tool.remedy}" for tool in missing)
            raise UsageError(f"SGLang compiles kernels as it starts, and cannot on the node {host}:{listed}")

    def reserve_ports(self, name: str, host: str) -> int:
        self._ports[name] = PortReservation(host, _PORTS_PER_SERVER)
        return self._ports[name].port

    def launch(self, name: str, host: str, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        defaults = collective_interfaces(host) | {"SGLANG_HOST_IP": host}
        environment = {key: os.environ.get(key, value) for key, value in defaults.items()} | environment
        # The server calls its own routes with a client that would follow the proxy variables.
        environment |= bypass_proxy(host) | {"PATH": engine_path()}
        if "--enable-memory-saver" in arguments:
            environment |= memory_saver_variables()
        self._servers[name] = ServerProcess("slimecp.engine.server_main", arguments, environment, log)

    def exit_status(self, name: str) -> int | None:
        return self._servers[name].exit_status()

    def log_tail(self, name: str) -> str:
        server = self._servers[name]
        return f"End of {server.log_path}:\n{server.log_tail()}"

    def kill(self, name: str) -> None:
        self._servers[name].kill()

    def stop(self, name: str) -> None:
        if server := self._servers.pop(name, None):
            server.stop()
        if ports := self._ports.pop(name, None):
            ports.release()
