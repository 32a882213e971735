"""Gated DeltaNet: a short convolution, then the gated delta rule, then a gated norm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from slimecp.blocks.initial import Constant, Initial, Uniform
from slimecp.blocks.megatron_names import MegatronName, wrapped_names
from slimecp.blocks.share import Share
from slimecp.blocks.spec import CacheBytes, Cost, Exchange, Keepable, Mixer, Serving, undivided
from slimecp.blocks.table import Entry, HfTensor, Rows, Split, same_name

Parts = tuple[tuple[Rows, ...], ...]

_FLOPS_PER_BYTE = 250  # about what a card multiplies in the time that it moves one byte
_CHUNK = 64  # tokens per chunk of the delta rule
_FACTORS = 6  # float32 values that it keeps per token and value head
_SPAN_STATES = 132  # it splits long blocks into about one state per multiprocessor


@dataclass(frozen=True)
class GdnShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    kind = "linear_attention"
    module = "linear_attn"

    shape: GdnShape
    interleaved: bool = False  # on disk, each key head's q, k, v and z are together, and so are its b and a

    @property
    def mixed_size(self) -> int:
        return self.shape.value_heads * self.shape.value_dim

    @property
    def projected_size(self) -> int:
        return sum(self.shape.qkv_sizes) + self.mixed_size + 2 * self.shape.value_heads

    @property
    def token_flops(self) -> int:
        return super().token_flops + 2 * sum(self.shape.qkv_sizes) * self.shape.conv_width + self._scan_flops

    def entries(self, prefix: str) -> list[Entry]:
        shape = self.shape
        conv = HfTensor(f"{prefix}linear_attn.conv1d.weight", (sum(shape.qkv_sizes), 1, shape.conv_width))
        norm = HfTensor(f"{prefix}linear_attn.norm.weight", (shape.value_dim,))
        return [
            Entry("linear_attn.in_proj.weight", Split.ROWS, self.input_parts(f"{prefix}linear_attn.")),
            Entry("linear_attn.conv_weight", Split.ROWS, self._qkv_parts(conv)),
            same_name(prefix, "linear_attn.A_log", Split.ROWS, shape.value_heads, float32=True),
            same_name(prefix, "linear_attn.dt_bias", Split.ROWS, shape.value_heads),
            Entry.stacking("linear_attn.norm_weight", Split.NONE, norm, float32=True),
            same_name(prefix, "linear_attn.out_proj.weight", Split.COLUMNS, self.hidden_size, self.mixed_size),
        ]

    def megatron_names(self) -> dict[str, MegatronName]:
        """LoRA's targets go by the names of Megatron's own GDN."""
        return wrapped_names(self.entries("")) | {
            f"linear_attn.{name}.weight": MegatronName(f"self_attention.{name}.weight", wrapped=True)
            for name in ("in_proj", "out_proj")
        }

    def shape_flags(self) -> dict[str, Any]:
        return {}  # slime reads its sizes from config.json

    def engine_cache(self, serving: Serving) -> CacheBytes:
        state = serving.state_width * self.mixed_size * self.shape.key_dim
        convolution = serving.width * sum(self.shape.qkv_sizes) * (self.shape.conv_width - 1)
        return CacheBytes(token=0, request=(state + convolution) // serving.ranks)

    def initial(self, parameter: str, tensor: HfTensor) -> Initial | None:
        """Rates from 1 to 16 and steps from 0.001 to 0.1, as in Mamba 2: heads remember 1 to 1,000 tokens."""
        own: dict[str, Initial] = {
            "linear_attn.A_log": Uniform(0.0, math.log(16)),
            "linear_attn.dt_bias": Uniform(math.log(1e-3), math.log(0.1)),
            "linear_attn.conv_weight": Uniform(-(self.shape.conv_width**-0.5), self.shape.conv_width**-0.5),
            "linear_attn.norm_weight": Constant(1.0),
        }
        return own.get(parameter)

    def input_parts(self, prefix: str) -> Parts:
        """q, k, v, z, b and a, the order in which the module splits its one input projection."""
        shape = self.shape

        def tensor(name: str, rows: int) -> HfTensor:
            return HfTensor(f"{prefix}in_proj_{name}.weight", (rows, self.hidden_size))

        def by_key_head(name: str, *sizes: int) -> Parts:
            stored = tensor(name, shape.key_heads * sum(sizes))
            return tuple(
                tuple(stored.rows(head * sum(sizes) + start, size) for head in range(shape.key_heads))
                for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
            )

        if self.interleaved:
            group = shape.value_heads // shape.key_heads
            keys, values = shape.key_dim, group * shape.value_dim
            return *by_key_head("qkvz", keys, keys, values, values), *by_key_head("ba", group, group)
        sizes = {"z": self.mixed_size, "b": shape.value_heads, "a": shape.value_heads}
        others = ((tensor(name, rows).rows(),) for name, rows in sizes.items())
        return *self._qkv_parts(tensor("qkv", sum(shape.qkv_sizes))), *others

    def core_memory(self, share: Share) -> Cost:
        qkv, values = (share.columns(size // share.tp) for size in (sum(self.shape.qkv_sizes), self.mixed_size))
        scan, gathered = self._scan_bytes(share), share.cp * self._summary_bytes(share)
        chunk_states = values * self.shape.key_dim // _CHUNK
        return Cost(
            saved=qkv + scan + 2 * values,
            forward=qkv + values + max(scan + gathered, values),
            # The gradients of the gate, the output, q, k and v; the errors; each chunk's state and its gradient.
            backward=2 * qkv + scan + gathered + 3 * values + 2 * chunk_states,
        )

    def keepable(self, share: Share) -> list[Keepable]:
        scan = self._scan_bytes(share) + share.columns(self.mixed_size // share.tp)
        halo = [Keepable("halo", 2 * self._halo_bytes(share), 0, always=True)] * (share.cp > 1)  # and the seams
        return [*halo, Keepable("scan", scan, share.flops(self._scan_flops)), *super().keepable(share)]

    def exchanges(self, share: Share) -> list[Exchange]:
        if share.cp == 1:
            return super().exchanges(share)
        halos, summaries = ((share.cp - 1) * size for size in (self._halo_bytes(share), self._summary_bytes(share)))
        # What runs meanwhile is bound by memory: the convolution, the chunks' scores, and the states made again.
        q, k, v = (share.columns(size // share.tp) * _FLOPS_PER_BYTE for size in self.shape.qkv_sizes)
        squares = share.columns(self.shape.value_heads // share.tp * _CHUNK) * _FLOPS_PER_BYTE
        return [
            *super().exchanges(share),
            Exchange("cp", halos, 2 * (q + k + v), serves="halo"),
            Exchange("cp", summaries, q + k + squares, serves="scan"),
            Exchange("cp", summaries, k + squares + v * (2 + self.shape.key_dim / _CHUNK), backward=True),
            Exchange("cp", halos, 3 * (q + k + v), backward=True),
        ]

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        return undivided("GDN key heads", self.shape.key_heads, tp)

    @property
    def _scan_flops(self) -> int:
        return 6 * self.mixed_size * self.shape.key_dim  # the state is read by the key, written, and read by the query

    def _qkv_parts(self, tensor: HfTensor) -> Parts:
        q, k, v = self.shape.qkv_sizes
        return (tensor.rows(0, q),), (tensor.rows(q, k),), (tensor.rows(q + k, v),)

    def _halo_bytes(self, share: Share) -> int:
        return share.width * share.blocks * (self.shape.conv_width - 1) * sum(self.shape.qkv_sizes) // share.tp

    def _summary_bytes(self, share: Share) -> int:
        """Of all this rank's blocks and heads."""
        shape = self.shape
        return share.blocks * shape.value_heads // share.tp * 4 * shape.key_dim * (shape.key_dim + shape.value_dim)

    def _scan_bytes(self, share: Share) -> int:
        """What the delta rule saves besides its inputs."""
        heads = self.shape.value_heads // share.tp
        span_states = min(_SPAN_STATES, heads * share.tokens // (8 * _CHUNK)) + heads * share.blocks
        summary = self._summary_bytes(share) // (heads * share.blocks)
        per_token = 2 * share.columns(heads * _CHUNK) + 4 * share.tokens * heads * (_FACTORS + 3)
        return per_token + span_states * summary * 3 // 2
