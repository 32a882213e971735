"""A Ray cluster of our own, on this machine, that contacts nothing and by default listens on loopback only."""

import json
import os
import secrets
import time

from slimecp.errors import JobError
from slimecp.system.network import LOOPBACK, bypass_proxy
from slimecp.system.process import ServerProcess

_START_SECONDS = 300


class PrivateRay:
    """Ends, with everything that runs on it, on `stop` or when this process dies. Port 0 picks a free port."""

    def __init__(
        self,
        dashboard_port: int | None = None,
        nodes: int = 1,
        gpus: int | None = None,
        host: str = LOOPBACK,
        join: str | None = None,
    ) -> None:
        """Another `host` opens it to the nodes that have its token. With `join` it is such a node."""
        # What any process needs, besides the address, to join the cluster.
        self.environment = bypass_proxy(host) | {
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            # At 1, Ray swaps loopback for the machine's outward address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(host != LOOPBACK)),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
        }
        settings = json.dumps(
            {"dashboard_port": dashboard_port, "nodes": nodes, "gpus": gpus, "host": host, "join": join}
        )
        self._process = ServerProcess("slimecp.cluster.head_main", [settings], self.environment | {"RAY_ADDRESS": ""})
        try:
            self.address, self.dashboard = self._wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def _wait_until_ready(self) -> tuple[str, str]:
        ready = self._process.scratch / "ready"
        deadline = time.monotonic() + _START_SECONDS
        while not ready.exists():
            if self._process.exit_status() is not None or time.monotonic() > deadline:
                raise JobError(f"Ray did not start. End of its log:\n{self._process.log_tail()}")
            time.sleep(0.05)
        found = json.loads(ready.read_text())
        return found["address"], found["dashboard"]

    def stop(self) -> None:
        self._process.stop()
