"""The driver's side of the ways that weights reach the engines."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from slimecp.blocks import Architecture
from slimecp.engine.client import EngineClient
from slimecp.system.threads import for_each


@dataclass(frozen=True)
class Receiver:
    client: EngineClient
    gpu_count: int
    first_rank: int  # when colocated, the trainer rank that shares the engine's first GPU


def selector(model: Architecture) -> str:
    """Which of an engine's models take part in a sync. A draft that is not trained is left alone."""
    return "all" if model.trains_draft else "target"


class Transport(Protocol):
    def send(self, receivers: Sequence[Receiver], version: int) -> list[str]:
        """Loads the trainer's weights into paused engines. Returns the names it streamed, if any."""

    def forget_versions(self) -> None:
        """Their numbers may come again, for other weights."""


class StreamTransport:
    """From the trainer's memory. `stream` runs `WeightSender.send` on every trainer rank."""

    def __init__(self, stream: Callable[[Sequence[Receiver], int], list[str]], model: Architecture) -> None:
        self._stream, self._selector = stream, selector(model)
        self._interrupted = False

    def forget_versions(self) -> None:
        """Nothing is kept of them."""

    def send(self, receivers: Sequence[Receiver], version: int) -> list[str]:
        if self._interrupted:  # as by a trainer's death. SGLang refuses to begin an update while one is open
            for_each(receivers, lambda receiver: receiver.client.request("POST", "/end_weight_update", {}))
        self._interrupted = True
        for_each(receivers, lambda receiver: receiver.client.post("/begin_weight_update", selector=self._selector))
        names = self._stream(receivers, version)
        for_each(receivers, lambda receiver: receiver.client.post("/end_weight_update"))
        self._interrupted = False
        return names


class DiskTransport:
    """Through a Hugging Face export in a folder that every node sees. Only the newest export is kept, unless `keep`."""

    def __init__(self, folder: Path, export: Callable[[Path], object], keep: bool = False) -> None:
        self._folder = folder.absolute()
        self._keep = keep
        self._export = export
        self._newest: Path | None = None

    def forget_versions(self) -> None:
        if self._newest and not self._keep:
            shutil.rmtree(self._newest, ignore_errors=True)
        self._newest = None

    def send(self, receivers: Sequence[Receiver], version: int) -> list[str]:
        path = self._folder / f"weight_v{version:06d}"
        if path != self._newest:
            shutil.rmtree(path, ignore_errors=True)  # an earlier run's
            self._export(path)
            self.forget_versions()
            self._newest = path
        load_from_disk(receivers, path, version)
        return []


def load_from_disk(receivers: Sequence[Receiver], folder: Path, version: int) -> None:
    fields = {"model_path": str(folder), "weight_version": str(version), "flush_cache": False}
    for_each(receivers, lambda receiver: receiver.client.post("/update_weights_from_disk", **fields))
