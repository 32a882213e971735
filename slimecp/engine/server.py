"""One engine as the driver sees it: SGLang servers that we run on one or more nodes, or someone else's."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from slimecp.config import Config
from slimecp.config.architecture import read_architecture
from slimecp.config.rope_override import FLAG, Override
from slimecp.engine.client import EngineClient, EngineDown
from slimecp.engine.command import API_KEY_VARIABLE, KEY_VARIABLE, ServerAddress, server_arguments, server_environment
from slimecp.engine.draft import check_draft_survives_sync
from slimecp.engine.host import EngineHost
from slimecp.engine.options import engine_keys, model_override, server_options
from slimecp.errors import JobError, UsageError
from slimecp.system.network import host_and_port
from slimecp.system.restart_limit import RestartLimit
from slimecp.system.threads import for_each

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 60
_MAX_RESTARTS_PER_HOUR = 3
_DEFAULT_WATCHDOG_SECONDS = 300
_IDLE_REPLY_SECONDS = 60
_CACHES = ("kv_cache", "cuda_graph")
# These serve requests that never meet the check of the key.
_WITHOUT_KEYS: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "--sglang-tokenizer-worker-num": lambda given: given.get("sglang_tokenizer_worker_num", 1) > 1,
    "--sglang-grpc-port": lambda given: given.get("sglang_grpc_port"),
}

type PauseMode = Literal["abort", "retract", "in_place"]


@dataclass(frozen=True)
class EngineNode:
    """An engine's share of one node."""

    host: EngineHost
    address: str
    gpus: tuple[str, ...]  # empty on a CPU
    threads: int


class Engine(ABC):
    client: EngineClient
    gpu_count: int
    first_gpu = 0  # its place among the GPUs of all engines

    def __init__(self, index: int, config: Config) -> None:
        self.index = index
        self.name = f"engine {index}" + f" of {config.fleets.name}" * bool(config.fleets.name)
        self._config = config
        self._paused: PauseMode | None = None
        self._released: set[str] = set()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def retire(self, cause: EngineDown) -> None:
        """Ends a failed engine so that `start` can replace it, or raises `JobError` if it cannot be replaced."""

    @abstractmethod
    def stop(self) -> None:
        """Ends what `start` began, if anything."""

    @abstractmethod
    def check_process(self) -> None:
        """Raises `EngineDown` if a process of ours has exited."""

    def crash(self) -> None:
        """Ends its processes as a fault would, to show that the job recovers. Someone else's are left alone."""
        logger.info("No effect (%s is not the job's to end): --use-fault-tolerance under --ci-test", self.name)

    def probe(self) -> None:
        client = self._prompt_client()
        client.settings()
        deadline = time.monotonic() + client.timeout
        while not (self._paused or client.is_generating()):
            if time.monotonic() > deadline:
                raise EngineDown(f"{client} gave no token within {client.timeout:g} s")
            time.sleep(1)

    def drain(self) -> None:
        self._prompt_client().drain()

    def pause(self, mode: PauseMode = "abort") -> None:
        """Holds back new requests. Running ones end with what they have under `abort`, and else go on at `resume`.

        `retract` then computes their caches again, under the new weights. `in_place` keeps every cache as it is.
        """
        if self._paused:
            return
        if mode == "retract":
            self._prompt_client().retract()
        else:
            self._prompt_client().post("/pause_generation", mode=mode)
        if mode == "abort":
            self.drain()
        self._paused = mode

    def discard_requests(self) -> None:
        """Pauses with nothing queued, from any state. Raises `EngineDown` if a broken sync still holds the engine."""
        if self._paused:
            self.client.within(_IDLE_REPLY_SECONDS).settings()
        if self._paused == "retract":
            self.drain()
            self._paused = "abort"
        elif self._paused == "in_place":  # running requests can be aborted only as they run
            self.client.post("/continue_generation")
            self._paused = None
        self.pause()

    @property
    def weights_released(self) -> bool:
        return "weights" in self._released

    def release_memory(self) -> None:
        self.pause()  # SGLang exits if a request runs while its memory is released
        self._release_memory("weights", *_CACHES)

    def prepare_for_weights(self) -> None:
        self.pause()
        if self._config.cluster.offload_rollout and self._paused != "in_place":
            self._release_memory(*_CACHES)  # an engine that has just started still has them, and buckets need the room
        self._resume_memory("weights")

    def wake(self) -> None:
        """For one that is sent no weights, and has kept its own on the host."""
        self._resume_memory("weights")
        self.resume()

    def resume(self) -> None:
        self._resume_memory(*_CACHES)
        if self._paused == "retract":
            self._prompt_client().flush()
        elif self._paused != "in_place":
            self.drain()
        self.client.post("/continue_generation")
        self._paused = None

    def _release_memory(self, *tags: str) -> None:
        if wanted := set(tags) - self._released:
            self._released |= wanted
            self.client.post("/release_memory_occupation", tags=sorted(wanted))

    def _resume_memory(self, *tags: str) -> None:
        if wanted := self._released.intersection(tags):
            self.client.post("/resume_memory_occupation", tags=sorted(wanted))
            self._released -= wanted

    def _prompt_client(self) -> EngineClient:
        """For calls that wait for one forward pass at most. SGLang's watchdog says how long that may take."""
        given = server_options(self._config).values
        return self.client.within(given.get("sglang_watchdog_timeout", _DEFAULT_WATCHDOG_SECONDS))

    def _connect(self, url: str, job_key: str | None = None) -> None:
        api_key, admin_key = engine_keys(self._config)
        timeout = self._config.engine.engine_timeout_secs
        self.client = EngineClient(self.name, url, timeout, api_key or job_key, admin_key)


class ExternalEngine(Engine):
    def __init__(self, index: int, config: Config, address: str) -> None:
        super().__init__(index, config)
        self._connect(address.rstrip("/") if "://" in address else f"http://{address}")

    def start(self) -> None:
        try:
            settings = self.client.settings()
        except JobError as error:
            raise UsageError(f"--rollout-external-engine-addrs: {error}") from None
        self.gpu_count = settings["tp_size"]
        self._check_rope(settings.get("json_model_override_args") or "{}")
        check_draft_survives_sync(
            self._config, settings.get("speculative_draft_model_path"), settings.get("model_path")
        )
        # A job that was killed during a weight sync leaves the update open.
        self.client.request("POST", "/end_weight_update", {})

    def _check_rope(self, override: str) -> None:
        served = Override.parse(override)
        if not (served.rope or Override.among(self._config.engine.server_args).rope):
            return
        if read_architecture(self._config.model_dir, served).rope != self._config.architecture.rope:
            raise UsageError(
                f"{self.client} and the trainer differ in their rotary embedding. The engine was started with "
                f"--json-model-override-args '{override}'; give the job the same as {FLAG}"
            )

    def retire(self, cause: EngineDown) -> None:
        raise JobError(str(cause))

    def stop(self) -> None:
        """It outlives the job."""

    def check_process(self) -> None:
        """It has no process of ours."""


class ManagedEngine(Engine):
    def __init__(
        self, index: int, config: Config, nodes: list[EngineNode], logs: Path, job_key: str | None, first_gpu: int = 0
    ) -> None:
        super().__init__(index, config)
        self.gpu_count, self.first_gpu = config.cluster.rollout_num_gpus_per_engine, first_gpu
        self._nodes = nodes
        self._logs = logs
        given = server_options(config).values
        self._job_key = job_key
        for flag, unguarded in _WITHOUT_KEYS.items():
            if (job_key or any(engine_keys(config))) and unguarded(given):
                raise UsageError(f"{flag} cannot be used with a key, such as the one that guards a multi-node job")
        self._restarts = RestartLimit(_MAX_RESTARTS_PER_HOUR)
        if config.device == "cuda":  # now, since a colocated engine starts only after the trainer has loaded
            for node in nodes:
                node.host.check_toolchain(node.address)

    def start(self) -> None:
        self._launch()
        try:
            self._wait_until_ready()
            # A prefill and a decode step compile the kernels, and show now whether the engine's options work.
            self.client.post("/generate", input_ids=[0, 0], sampling_params={"max_new_tokens": 2, "ignore_eos": True})
            self.client.request("POST", "/freeze_gc")  # keeps start-up's objects out of later garbage collections
        except EngineDown as error:
            # Once it has run, its options are known to work, and another try may succeed.
            if self._restarts.total:
                raise
            raise JobError(f"while starting, {error}. {self._log_tail()}") from None

    def _wait_until_ready(self) -> None:
        started = reported = time.monotonic()
        while not self.client.is_ready():
            self.check_process()
            now = time.monotonic()
            if now - started > self.client.timeout:
                raise EngineDown(f"{self.client} was not ready within --engine-timeout-secs {self.client.timeout:g}")
            if now - reported > _PROGRESS_SECONDS:
                logger.info("Still waiting for %s after %.0f s", self.name, now - started)
                reported = now
            time.sleep(0.25)

    def retire(self, cause: EngineDown) -> None:
        if not self._restarts.take():
            raise JobError(f"{cause}, after {_MAX_RESTARTS_PER_HOUR} restarts within an hour. {self._log_tail()}")
        logger.warning("%s, and will be restarted. %s", cause, self._log_tail())
        self.stop()
        self._paused, self._released = None, set()

    def stop(self) -> None:
        def stop(node: EngineNode) -> None:
            with contextlib.suppress(JobError):  # a host that has died took its servers with it
                node.host.stop(self.name)

        for_each(self._nodes, stop)

    def check_process(self) -> None:
        for node in self._nodes:
            if (status := node.host.exit_status(self.name)) is not None:
                raise EngineDown(f"{self.client} exited with status {status}")

    def crash(self) -> None:
        logger.warning("Ending %s on purpose, because of --ci-test with --use-fault-tolerance", self.name)
        self._nodes[0].host.kill(self.name)

    def _launch(self) -> None:
        ports = [node.host.reserve_ports(self.name, node.address) for node in self._nodes]
        self._connect(f"http://{host_and_port(self._nodes[0].address, ports[0])}", self._job_key)
        rendezvous = host_and_port(self._nodes[0].address, ports[0] + 2)
        # A restarted engine must not replay the random numbers it has already used.
        seed = self._config.rollout.seed + self.index + 10007 * self._restarts.total
        for rank, (node, port) in enumerate(zip(self._nodes, ports, strict=True)):
            address = ServerAddress(node.address, port, port + 1, rendezvous)
            arguments = server_arguments(self._config, address, len(self._nodes), rank, seed)
            arguments += model_override(self._config)
            environment = server_environment(self._config) | {
                "CUDA_VISIBLE_DEVICES": ",".join(node.gpus),
                "OMP_NUM_THREADS": str(node.threads),
                API_KEY_VARIABLE: self.client.api_key or "",
                KEY_VARIABLE: self.client.admin_key or "",
            }
            log = self._logs / (f"engine-{self.index}-node-{rank}.log" if rank else f"engine-{self.index}.log")
            node.host.launch(self.name, node.address, arguments, environment, log)

    def _log_tail(self) -> str:
        exited = [node for node in self._nodes if node.host.exit_status(self.name) is not None]
        return (exited or self._nodes)[0].host.log_tail(self.name)
