"""Mamba-2: a short convolution, then the selective scan, then a gated norm over each group of heads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from slimecp.blocks.initial import Constant, Initial, Uniform
from slimecp.blocks.megatron_names import NORM, MegatronName
from slimecp.blocks.share import Share
from slimecp.blocks.spec import CacheBytes, Cost, Exchange, Keepable, Mixer, Serving, undivided
from slimecp.blocks.table import Entry, HfTensor, Split, same_name

_FLOPS_PER_BYTE = 250  # about what a card multiplies in the time that it moves one byte
_CHUNK = 64  # tokens per chunk of the scan
_FACTORS = 3  # float32 values that it keeps per token and head


@dataclass(frozen=True)
class Mamba2(Mixer):
    """TP splits its groups, and CP its tokens, so only TP has to divide anything."""

    kind = "mamba"
    module = "mixer"
    engine_endings = (("A_log", "A"),)

    heads: int
    head_dim: int
    groups: int  # of heads that share B and C, and are normed together
    state_size: int
    conv_width: int

    @property
    def mixed_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_sizes(self) -> dict[str, int]:
        """The parts that pass the convolution, in order and by Megatron's names."""
        return {"x": self.mixed_size, "B": self.groups * self.state_size, "C": self.groups * self.state_size}

    @property
    def input_sizes(self) -> dict[str, int]:
        """The same for the input projection."""
        return {"z": self.mixed_size, **self.conv_sizes, "dt": self.heads}

    @property
    def channels(self) -> int:
        return sum(self.conv_sizes.values())

    @property
    def projected_size(self) -> int:
        return sum(self.input_sizes.values())

    @property
    def token_flops(self) -> int:
        return super().token_flops + 2 * self.channels * self.conv_width + self._scan_flops

    def entries(self, prefix: str) -> list[Entry]:
        def in_parts(parameter: str, name: str, sizes: dict[str, int], *columns: int) -> Entry:
            tensor = HfTensor(f"{prefix}mixer.{name}", (sum(sizes.values()), *columns))
            parts = zip(accumulate(sizes.values(), initial=0), sizes.values(), strict=False)
            return Entry(f"mixer.{parameter}", Split.ROWS, tuple((tensor.rows(*part),) for part in parts))

        out_proj = same_name(prefix, "mixer.out_proj.weight", Split.COLUMNS, self.hidden_size, self.mixed_size)
        return [
            in_parts("in_proj.weight", "in_proj.weight", self.input_sizes, self.hidden_size),
            in_parts("conv_weight", "conv1d.weight", self.conv_sizes, 1, self.conv_width),
            in_parts("conv_bias", "conv1d.bias", self.conv_sizes),
            same_name(prefix, "mixer.A_log", Split.ROWS, self.heads, float32=True),
            same_name(prefix, "mixer.dt_bias", Split.ROWS, self.heads),
            same_name(prefix, "mixer.D", Split.ROWS, self.heads),
            Entry.stacking("mixer.norm_weight", Split.ROWS, HfTensor(f"{prefix}mixer.norm.weight", (self.mixed_size,))),
            replace(out_proj, adapted_unasked=False),  # PEFT refuses to load an adapter that has it
        ]

    def megatron_names(self) -> dict[str, MegatronName]:
        """Those of Megatron's own Mamba layer."""

        def conv(kind: str) -> MegatronName:
            return MegatronName(f"mixer.conv1d.{kind}", pieces=tuple(self.conv_sizes))

        return {entry.parameter: MegatronName(entry.parameter) for entry in self.entries("")} | {
            NORM: MegatronName("mixer.in_proj.layer_norm_weight", ("mixer.in_proj.layer_norm_weight", "norm.weight")),
            "mixer.in_proj.weight": MegatronName("mixer.in_proj.weight", pieces=tuple(self.input_sizes)),
            "mixer.conv_weight": conv("weight"),
            "mixer.conv_bias": conv("bias"),
            "mixer.norm_weight": MegatronName("mixer.norm.weight"),
        }

    def shape_flags(self) -> dict[str, Any]:
        return {
            "is_hybrid_model": True,
            "mamba_num_heads": self.heads,
            "mamba_head_dim": self.head_dim,
            "mamba_num_groups": self.groups,
            "mamba_state_dim": self.state_size,
        }

    def engine_cache(self, serving: Serving) -> CacheBytes:
        state = serving.state_width * self.mixed_size * self.state_size
        convolution = serving.width * self.channels * (self.conv_width - 1)
        return CacheBytes(token=0, request=(state + convolution) // serving.ranks)

    def initial(self, parameter: str, tensor: HfTensor) -> Initial | None:
        """Rates from 1 to 16 and steps from 0.001 to 0.1: heads remember 1 to 1,000 tokens."""
        own: dict[str, Initial] = {
            "mixer.A_log": Uniform(0.0, math.log(16)),
            "mixer.dt_bias": Uniform(math.log(1e-3), math.log(0.1)),
            "mixer.conv_weight": Uniform(-(self.conv_width**-0.5), self.conv_width**-0.5),
            "mixer.conv_bias": Constant(0.0),
            "mixer.D": Constant(1.0),
            "mixer.norm_weight": Constant(1.0),
        }
        return own.get(parameter)

    def core_memory(self, share: Share) -> Cost:
        convolved, values = (share.columns(size // share.tp) for size in (self.channels, self.mixed_size))
        scan, edges = self._scan_bytes(share), (1 + share.cp) * self._summary_bytes(share)
        chunk_states = values * self.state_size // _CHUNK
        return Cost(
            saved=convolved + scan + 2 * values,
            forward=convolved + scan + values + max(chunk_states + edges, values),
            # The gradients of the gate, the output, x, B and C; each chunk's state and its gradient.
            backward=2 * convolved + scan + edges + 2 * values + 2 * chunk_states,
        )

    def keepable(self, share: Share) -> list[Keepable]:
        scan = self._scan_bytes(share) + share.columns(self.mixed_size // share.tp)
        halo = [Keepable("halo", 2 * self._halo_bytes(share), 0, always=True)] * (share.cp > 1)  # and the seams
        return [*halo, Keepable("scan", scan, share.flops(self._scan_flops)), *super().keepable(share)]

    def exchanges(self, share: Share) -> list[Exchange]:
        if share.cp == 1:
            return super().exchanges(share)
        halos, summaries = ((share.cp - 1) * size for size in (self._halo_bytes(share), self._summary_bytes(share)))
        # What runs meanwhile is bound by memory: the convolution, and in backward the states made again.
        convolved, values = (
            share.columns(size // share.tp) * _FLOPS_PER_BYTE for size in (self.channels, self.mixed_size)
        )
        return [
            *super().exchanges(share),
            Exchange("cp", halos, 2 * convolved, serves="halo"),
            Exchange("cp", summaries, serves="scan"),
            Exchange("cp", summaries, values * (1 + self.state_size / _CHUNK), backward=True),
            Exchange("cp", halos, 3 * convolved, backward=True),
        ]

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        return undivided("Mamba groups", self.groups, tp)

    @property
    def _scan_flops(self) -> int:
        return 4 * self.mixed_size * self.state_size  # the state is written, and read

    def _halo_bytes(self, share: Share) -> int:
        return share.width * share.blocks * (self.conv_width - 1) * self.channels // share.tp

    def _summary_bytes(self, share: Share) -> int:
        """Of all this rank's blocks and heads. A single rank has none."""
        return (share.cp > 1) * share.blocks * self.heads // share.tp * 4 * self.state_size * (self.head_dim + 1)

    def _scan_bytes(self, share: Share) -> int:
        """What the scan saves besides its inputs: its factors, and the states that enter the blocks."""
        return 4 * _FACTORS * share.tokens * self.heads // share.tp + self._summary_bytes(share)
