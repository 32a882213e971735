"""Finds the samples that a run kept. They are whole, and may add up to gigabytes, so each line is read when shown."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from slimecp.tracking.report.records import read_records
from slimecp.tracking.samples_file import SAMPLES_VERSION


class KeptSamples(Mapping[int, list[dict[str, Any]]]):
    """By step, in order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[int, int] = {}

    def add(self, step: int, offset: int) -> None:
        self.forget_from(step)
        self._offsets[step] = offset

    def forget_from(self, step: int) -> None:
        """A job that resumed from an earlier checkpoint has undone those."""
        while self._offsets and next(reversed(self._offsets)) >= step:
            self._offsets.popitem()

    def __getitem__(self, step: int) -> list[dict[str, Any]]:
        return [sample for sample in self.line(step)["samples"] if isinstance(sample, dict)]

    def line(self, step: int) -> dict[str, Any]:
        return next(read_records(self._path, SAMPLES_VERSION, self._offsets[step]))[1]

    def __iter__(self) -> Iterator[int]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)


def index_samples(path: Path) -> tuple[KeptSamples, dict[str, KeptSamples]]:
    """Those of training by rollout id, and those of each evaluation set by the number of rollouts done."""
    training, evaluations = KeptSamples(path), dict[str, KeptSamples]()
    for offset, record in read_records(path, SAMPLES_VERSION) if path.exists() else ():
        if not isinstance(record.get("samples"), list):
            continue
        if isinstance(rollout_id := record.get("rollout_id"), int):
            training.add(rollout_id, offset)
            for kept in evaluations.values():
                kept.forget_from(rollout_id + 1)
        elif isinstance(step := record.get("eval_step"), int):
            done = step + 1 if step or list(training) == [0] else 0  # before and after the first rollout are both 0
            done = given if isinstance(given := record.get("rollouts_trained"), int) else done
            evaluations.setdefault(str(record.get("eval_set")), KeptSamples(path)).add(done, offset)
    return training, evaluations
