"""The router as the driver sees it: a process beside the driver, or the user's."""

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slimecp.config import Config
from slimecp.config.tower import asks_for_images
from slimecp.engine.client import Endpoint, EngineClient, EngineDown
from slimecp.engine.command import flag_list
from slimecp.engine.options import router_options, uses_stock_router
from slimecp.engine.router.router_main import KEY_VARIABLE
from slimecp.errors import JobError, UsageError
from slimecp.images.format import Marks
from slimecp.system.network import LOOPBACK, PortReservation, host_and_port
from slimecp.system.process import ServerProcess
from slimecp.system.restart_limit import RestartLimit

logger = logging.getLogger(__name__)

_DEADLINE_SECONDS = 120
_PROBE_INTERVAL_SECONDS = 20
_MAX_RESTARTS_PER_HOUR = 10


class Router:
    def __init__(self, config: Config, logs: Path) -> None:
        self._process: ServerProcess | None = None
        self._reserved: list[PortReservation] = []
        self._added: dict[str, EngineClient] = {}
        self._lock = threading.RLock()
        self._restarts = RestartLimit(_MAX_RESTARTS_PER_HOUR)
        self._probed = time.monotonic()
        self._stopped = self._has_answered = False
        self._key: str | None = None  # for its control routes
        self._is_own = not uses_stock_router(config)
        suffix = f"-{config.fleets.name}" * bool(config.fleets.name)
        if config.engine.sglang_router_ip and config.engine.sglang_router_port:
            if router_options(config).arguments:
                raise UsageError("--router-* flags cannot reach the running router that --sglang-router-ip names")
            self.ip, self.port = config.engine.sglang_router_ip, config.engine.sglang_router_port
        else:
            self._launch(config, logs / f"router{suffix}.log")
        url = f"http://{host_and_port(self.ip, self.port)}"
        self.endpoint = Endpoint(
            f"the router{suffix.replace('-', ' of ', 1)}", url, _DEADLINE_SECONDS, admin_key=self._key
        )
        if not self._is_own:
            logger.info("These flags put sglang-router in place of the job's own, and it drops some request fields")

    def _launch(self, config: Config, log: Path) -> None:
        given = router_options(config)
        # Plugins run in the driver, so no other node needs the router.
        host = given.values["router_host"] if "--host" in given.arguments else LOOPBACK
        try:
            self._reserved = [PortReservation(host, port=config.engine.sglang_router_port or 0)]
        except OSError as error:
            raise UsageError(f"--sglang-router-port: the router cannot listen on {host}: {error.strerror}") from None
        self.ip = socket.gethostbyname(socket.gethostname()) if host == "0.0.0.0" else host
        self.port = self._reserved[0].port
        settings = {
            "--host": host,
            "--port": self.port,
            "--request-timeout-secs": config.engine.sglang_router_request_timeout_secs,
        }
        if not self._is_own:
            self._reserved.append(PortReservation(LOOPBACK))
            settings |= {
                "--prometheus-host": LOOPBACK,
                "--prometheus-port": self._reserved[1].port,
                "--balance-abs-threshold": 8,  # its own 64 would leave engines idle while one queues long samples
                "--log-level": "warn",
            }
            # The job watches the engines itself. A paused or busy one would fail the router's checks.
            arguments = [*flag_list(settings), "--disable-health-check", "--disable-circuit-breaker", *given.arguments]
        else:
            rollout = config.rollout
            settings |= {"--group-size": rollout.n_samples_per_prompt, "--groups": rollout.over_sampling_batch_size}
            arguments = ["--own", *flag_list(settings), *["--images"] * asks_for_images(config.flat())]
            if (model := config.known_architecture) and model.vision:  # its engines read images in any job
                arguments += ["--marks", *map(str, Marks.of(config.model_dir))]
        # sglang-router would send requests for the engines to a proxy, even with NO_PROXY=*.
        direct = {name: "" for name in os.environ if name.lower().endswith("_proxy")} | {"HF_HUB_OFFLINE": "1"}
        # sglang-router can guard its list of engines only as a whole, and plugins read it with clients of their own.
        self._key = secrets.token_urlsafe(32) if self._is_own or host != LOOPBACK else None
        variables = direct | {KEY_VARIABLE: self._key or ""}
        self._new_process = lambda: ServerProcess("slimecp.engine.router.router_main", arguments, variables, log)
        self._process = self._new_process()

    def restart(self) -> None:
        """Replaces a router of the job's by a new one, at the same address and with the same engines."""
        if self._process is None:
            raise JobError(f"{self.endpoint} is not the job's to restart")
        self._process.stop()
        self._process = self._new_process()
        self._wait("start", lambda: self._workers() is not None)
        for engine in list(self._added.values()):
            self._add(engine)

    @property
    def restarts(self) -> int:
        return self._restarts.total

    def add(self, engine: EngineClient) -> None:
        """Returns once the router sends requests to the engine."""
        self._restarting_if_down(lambda: self._add(engine))

    def remove(self, url: str) -> None:
        self._added.pop(url, None)
        self._restarting_if_down(lambda: self._remove(url))

    def keep_alive(self) -> None:
        """Restarts a router of the job's that has exited or does not answer."""
        self._restarting_if_down(self._probe)

    def _restarting_if_down(self, call: Callable[[], None]) -> None:
        with self._lock:
            down = False
            while True:
                try:
                    if down:
                        self.restart()
                    return call()
                except EngineDown as cause:
                    self._count_restart(cause)
                    down = True

    def _count_restart(self, cause: EngineDown) -> None:
        """Raises JobError where there can be none. EngineDown would have an engine restarted."""
        refused_its_flags = self._process and not self._has_answered and 0 <= (self._process.exit_status() or -1) < 128
        if self._process is None or self._stopped or refused_its_flags:
            raise JobError(str(cause)) from None
        if not self._restarts.take():
            raise JobError(f"after {_MAX_RESTARTS_PER_HOUR} restarts within an hour, {cause}") from None
        logger.warning("Restarting the router, because %s", cause)

    def _probe(self) -> None:
        self.check_process()
        if self._process and time.monotonic() - self._probed > _PROBE_INTERVAL_SECONDS:
            self.endpoint.call("GET", "/workers")
            self._probed = time.monotonic()

    def _add(self, engine: EngineClient) -> None:
        self._wait("start", lambda: self._workers() is not None)
        self._added[engine.url], self._has_answered = engine, True
        if not self._entries(engine.url):
            worker = {"url": engine.url, "worker_type": "regular", "api_key": engine.api_key}
            worker |= {"admin_key": engine.admin_key} if self._is_own else {}
            self.endpoint.call("POST", "/workers", worker)
        self._wait(f"accept {engine}", lambda: any(entry["is_healthy"] for entry in self._entries(engine.url)))

    def _remove(self, url: str) -> None:
        for entry in self._entries(url):
            self.endpoint.call("DELETE", f"/workers/{entry['id']}")
        # Removal is asynchronous, and a restarted engine may get the same address.
        self._wait(f"drop {url}", lambda: not self._entries(url))

    def check_process(self) -> None:
        if self._process and (status := self._process.exit_status()) is not None:
            tail = self._process.log_tail()
            raise EngineDown(f"{self.endpoint} exited with status {status}. End of {self._process.log_path}:\n{tail}")

    def stop(self) -> None:
        self._stopped = True
        if self._process:
            self._process.stop()
        else:
            with contextlib.suppress(JobError):
                for url in list(self._added):
                    self.remove(url)
        for reservation in self._reserved:
            reservation.release()

    def _workers(self) -> list[dict[str, Any]]:
        return list(self.endpoint.within(10).call("GET", "/workers")["workers"])

    def _entries(self, url: str) -> list[dict[str, Any]]:
        # With --router-dp-aware, each data-parallel rank of an engine is an entry named url@rank.
        return [entry for entry in self._workers() if entry["url"].partition("@")[0] == url]

    def _wait(self, goal: str, reached: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while time.monotonic() < deadline:
            self.check_process()
            with contextlib.suppress(EngineDown):
                if reached():
                    return
            time.sleep(0.1)
        raise JobError(f"{self.endpoint} did not {goal} within {_DEADLINE_SECONDS} s")
