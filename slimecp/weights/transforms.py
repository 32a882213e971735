"""What happens to a parameter on its way to the engines. Each rank transforms its own cut, before the gathering."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from slimecp.blocks.table import Entry, HfTensor, Split
from slimecp.config import Config
from slimecp.planner.weight_sync import sends_fused_experts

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


def engine_transforms(config: Config) -> tuple[Transform, ...]:
    """Those that this job's engines need, in order. A trainer merges its adapters before them."""
    return (FuseExperts(),) if sends_fused_experts(config) else ()
