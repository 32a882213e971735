"""The process that holds a private Ray cluster. `PrivateRay` starts it, with the environment it needs."""

import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address

from slimecp.system import scoped
from slimecp.system.network import LOOPBACK
from slimecp.system.stop_signals import STOP_SIGNALS

_SYSTEM_CONFIG = {
    # Ray would start an idle worker for every core, and export metrics that nobody collects.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
}


class _OfflineNode(Node):
    """Ray's API server asks cloud metadata addresses where it runs, even with usage statistics and dashboard off."""

    def start_api_server(self, *, include_dashboard: bool | None, **options: Any) -> None:
        if not include_dashboard:
            self._webui_url = ""
            return
        # It does not ask when this file exists. No other process sees the substitute home folder.
        home = Path(tempfile.mkdtemp())
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        with scoped.variable("HOME", str(home)):
            super().start_api_server(include_dashboard=True, **options)


def main(dashboard_port: int | None, nodes: int, gpus: int | None, host: str, join: str | None) -> None:
    # A scheduler sends SIGTERM to all of a job's processes, and the job needs Ray to save. Ray's processes install
    # handlers of their own, but they inherit the block.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    scratch = Path(tempfile.gettempdir())
    shared = {
        "node_ip_address": host,
        "temp_dir": str(scratch),
        "num_gpus": gpus,
        "min_worker_port": 0,
        "max_worker_port": 0,
        "dashboard_agent_listen_port": 0,
    }
    if join:
        node = Node(RayParams(gcs_address=join, **shared), spawn_reaper=False)
    else:
        node = _start_head(dashboard_port, nodes, shared)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # for threads that are older than the block
    ready = scratch / "ready.partial"
    ready.write_text(json.dumps({"address": node.gcs_address, "dashboard": None if join else node.webui_url}))
    ready.rename(scratch / "ready")
    signal.pause()


def _start_head(dashboard_port: int | None, nodes: int, shared: dict[str, Any]) -> Node:
    parameters = RayParams(
        include_dashboard=dashboard_port is not None,
        dashboard_host=LOOPBACK,
        dashboard_port=dashboard_port,
        no_monitor=True,
        _system_config=_SYSTEM_CONFIG,
        **shared,
    )
    # A cluster not marked as made by `ray.init` tells Ray's usage server that its statistics are off.
    head = _OfflineNode(parameters, head=True, spawn_reaper=False, ray_init_cluster=True)
    # Without this file, a submitted job is pointed at whichever cluster Ray finds first on the machine.
    write_ray_address(head.gcs_address, shared["temp_dir"])
    for _ in range(nodes - 1):
        Node(RayParams(gcs_address=head.gcs_address, include_log_monitor=False, **shared), spawn_reaper=False)
    return head


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
