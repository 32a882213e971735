"""What happens to a parameter on its way to the engines. Each rank transforms its own cut, before the gathering."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from slimecp.blocks.fp8 import BLOCK, SCALE_SUFFIX, blocks_in, is_cut_in_whole_blocks, runs_of, scale_shape
from slimecp.blocks.table import Entry, HfTensor, Rows, Split
from slimecp.config import Config
from slimecp.config.fp8 import trainer_cuts
from slimecp.ops.fp8 import CODES
from slimecp.planner.weight_sync import sends_fused_experts
from slimecp.weights.fp8 import Fp8Format

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.weight")


class Transform:
    """It changes nothing but what a subclass overrides. Equal transforms share one plan of the gathering."""

    def outputs(self, entry: Entry, dtype: torch.dtype) -> list[tuple[Entry, torch.dtype]]:
        """What is sent in the entry's place, split between the same ranks. Every rank gives the same answer."""
        return [(entry, dtype)]

    def apply(self, entry: Entry, matrix: Tensor, stand_ins: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """From this rank's cut of the entry, which may be on the host, to its cut of each output.

        `stand_ins` has the values of the parameters that are not on the device.
        """
        return [matrix]


@dataclass(frozen=True)
class FuseExperts(Transform):
    """A layer's experts as one tensor: `gate_up_proj` [E, 2I, H], or `down_proj` [E, H, I]."""

    def outputs(self, entry: Entry, dtype: torch.dtype) -> list[tuple[Entry, torch.dtype]]:
        if entry.split is not Split.EXPERTS:
            return [(entry, dtype)]
        names = [match for tensor in entry.tensors if (match := _ONE_EXPERT.fullmatch(tensor.name))]
        projections = "_".join(dict.fromkeys(name[3] for name in names))
        experts, (height, width) = len({name[2] for name in names}), entry.local_shape(1)
        fused = HfTensor(f"{names[0][1]}.{projections}_proj", (experts, height // experts, width))
        return [(replace(entry, parts=((fused.rows(),),)), dtype)]


@dataclass(frozen=True)
class Quantise(Transform):
    """Scales, and then codes, where a cut is whole blocks. `Fp8Format.for_engines` does the rest after gathering."""

    fp8: Fp8Format
    cuts: tuple[tuple[Split, int], ...]
    device: torch.device

    def outputs(self, entry: Entry, dtype: torch.dtype) -> list[tuple[Entry, torch.dtype]]:
        made = []
        for run, quantised, _ in self._runs(entry):
            made += [(_scales_of(run), torch.float32), (run, CODES)] if quantised else [(run, dtype)]
        return made

    def apply(self, entry: Entry, matrix: Tensor, stand_ins: Mapping[Tensor, Tensor]) -> list[Tensor]:
        made: list[Tensor] = []
        for run, quantised, rows in self._runs(entry):
            if quantised:
                values = matrix[rows].to(self.device, non_blocking=True)
                made += reversed(self.fp8.quantised(run.parts[0][0].tensor.name, values))
            else:
                made.append(matrix[rows])
        return made

    def _runs(self, entry: Entry) -> Iterator[tuple[Entry, bool, slice]]:
        ranks = dict(self.cuts)[entry.split]
        for run, quantised, rows in runs_with_rows(entry, ranks, self.fp8):
            yield run, quantised and is_cut_in_whole_blocks(run, ranks), rows


def runs_with_rows(entry: Entry, ranks: int, fp8: Fp8Format) -> Iterator[tuple[Entry, bool, slice]]:
    """As `runs_of`, with the rows that each takes in a rank's cut."""
    start = 0
    for run, quantised in runs_of(entry, fp8.quantises):
        yield run, quantised, slice(start, start := start + run.local_shape(ranks)[0])


def _scales_of(entry: Entry) -> Entry:
    def of_rows(rows: Rows) -> Rows:
        tensor = HfTensor(rows.tensor.name + SCALE_SUFFIX, scale_shape(rows.tensor.shape))
        return tensor.rows(rows.start // BLOCK, blocks_in(rows.count))

    return replace(entry, parts=tuple(tuple(map(of_rows, part)) for part in entry.parts))


def engine_transforms(
    config: Config, fp8: Fp8Format | None = None, device: torch.device | None = None
) -> tuple[Transform, ...]:
    """Those that this job's engines need, in order. A trainer merges its adapters before them."""
    transforms: tuple[Transform, ...] = (FuseExperts(),) if sends_fused_experts(config) else ()
    if fp8:
        transforms += (Quantise(fp8, tuple(trainer_cuts(config).items()), device or torch.device(config.device)),)
    return transforms
