"""Measures the time and peak memory of each phase of a rank's work."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from slimecp.config import Config
from slimecp.errors import JobError
from slimecp.planner.estimate import GIB
from slimecp.planner.plan import out_of_memory_advice
from slimecp.trainer.peak import peak_flops


@dataclass
class Readings:
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    peak_bytes: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    reserved_bytes: list[int] = field(default_factory=list)  # one per micro-batch and phase
    peak_flops: float = 0


class Meter:
    """On a GPU the peak is of allocated memory, and reserved is the allocator's. On a CPU both are resident memory."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._on_gpu = config.device == "cuda"
        self._readings = Readings()
        self._tokens = 0

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._tokens = 0
        self._reset_peak()
        start = time.perf_counter()
        with self.explaining_out_of_memory(name):
            yield
        if self._on_gpu:
            torch.cuda.synchronize()
        self._readings.seconds[name] += time.perf_counter() - start
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else _process_status("VmHWM")
        self._readings.peak_bytes[name] = max(self._readings.peak_bytes[name], peak)
        self._sample_reserved()

    @contextlib.contextmanager
    def explaining_out_of_memory(self, name: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise JobError(self._out_of_memory_message(name, error)) from None

    def start_micro_batch(self, tokens: int) -> None:
        self._tokens = tokens
        self._sample_reserved()

    def take_readings(self) -> Readings:
        readings, self._readings = self._readings, Readings()
        peak = peak_flops(self._config.device, self._config.dtype, self._config.cluster.gpu_type)
        return replace(readings, seconds=dict(readings.seconds), peak_bytes=dict(readings.peak_bytes), peak_flops=peak)

    def _out_of_memory_message(self, phase: str, error: Exception) -> str:
        where = f" on a micro-batch of {self._tokens:,} tokens" if self._tokens else ""
        return f"out of memory in phase {phase}{where}. {out_of_memory_advice(self._config, self._tokens)}\n{error}"

    def _sample_reserved(self) -> None:
        self._readings.reserved_bytes.append(torch.cuda.memory_reserved() if self._on_gpu else _process_status("VmRSS"))

    def _reset_peak(self) -> None:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
            return
        with contextlib.suppress(OSError):  # some sandboxes lack the file; the peak is then the process's
            Path("/proc/self/clear_refs").write_text("5")


def reading_metrics(ranks: Sequence[Readings]) -> dict[str, float]:
    """Times and peaks are those of the worst rank; reserved memory is pooled over all of them."""
    metrics = {"perf/peak_tflops": max(rank.peak_flops for rank in ranks) / 1e12}
    for phase in ranks[0].seconds:
        metrics[f"perf/{phase}_time"] = max(rank.seconds[phase] for rank in ranks)
        metrics[f"memory/{phase}_peak_gib"] = max(rank.peak_bytes[phase] for rank in ranks) / GIB
    reserved = np.concatenate([rank.reserved_bytes for rank in ranks]) / GIB
    statistics = {"max": reserved.max(), "p99": np.percentile(reserved, 99), "mean": reserved.mean()}
    return metrics | {f"memory/reserved_{name}_gib": float(value) for name, value in statistics.items()}


def _process_status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{key}:")), 0)
