"""RetNet's multi-scale retention: linear attention with rotated queries and keys, and a fixed decay per head."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slimecp.blocks.initial import Initial, Uniform
from slimecp.blocks.megatron_names import MegatronName, wrapped_names
from slimecp.blocks.share import Share
from slimecp.blocks.spec import CacheBytes, Cost, Exchange, Keepable, Mixer, Serving, undivided
from slimecp.blocks.table import Entry, HfTensor, Split, same_name

_ROTATION_BASE = 10000.0
_CHUNK_BYTES = 256  # the kernels' chunk is 128 tokens of 16 bits, or 64 of 32


@dataclass(frozen=True)
class Retention(Mixer):
    kind = "retention"
    module = "retention"

    heads: int
    key_dim: int
    value_dim: int

    @property
    def log_decays(self) -> tuple[float, ...]:
        return tuple(math.log1p(-(2.0 ** (-5 - head))) for head in range(self.heads))

    @property
    def frequencies(self) -> tuple[float, ...]:
        """Radians per token, for each pair of a head's key."""
        pairs = self.key_dim // 2
        return tuple(_ROTATION_BASE ** (-pair / max(pairs - 1, 1)) for pair in range(pairs))

    @property
    def mixed_size(self) -> int:
        return self.heads * self.value_dim

    @property
    def input_sizes(self) -> dict[str, int]:
        """Queries, keys, values and gates, in the order of the one input projection."""
        keys = self.heads * self.key_dim
        return {"q": keys, "k": keys, "v": self.mixed_size, "g": self.mixed_size}

    @property
    def projected_size(self) -> int:
        return sum(self.input_sizes.values())

    @property
    def token_flops(self) -> int:
        return super().token_flops + self._scan_flops

    def entries(self, prefix: str) -> list[Entry]:
        sizes = self.input_sizes.items()
        inputs = (HfTensor(f"{prefix}retention.{name}_proj.weight", (size, self.hidden_size)) for name, size in sizes)
        return [
            Entry.stacking("retention.in_proj.weight", Split.ROWS, *inputs),
            same_name(prefix, "retention.out_proj.weight", Split.COLUMNS, self.hidden_size, self.mixed_size),
        ]

    def megatron_names(self) -> dict[str, MegatronName]:
        return wrapped_names(self.entries(""))

    def shape_flags(self) -> dict[str, Any]:
        return {"num_attention_heads": self.heads, "num_query_groups": self.heads, "kv_channels": self.key_dim}

    def engine_cache(self, serving: Serving) -> CacheBytes:
        return CacheBytes(token=0, request=serving.state_width * self.mixed_size * self.key_dim // serving.ranks)

    def initial(self, parameter: str, tensor: HfTensor) -> Initial:
        """torchscale's."""
        return Uniform.xavier(tensor.shape, 2**-2.5 if parameter == "retention.in_proj.weight" else 1.0)

    def core_memory(self, share: Share) -> Cost:
        rotated, values = (share.columns(size // share.tp) for size in (2 * self.input_sizes["k"], self.mixed_size))
        chunk_states = values * self.key_dim * share.width // _CHUNK_BYTES
        edges = self._summary_bytes(share)
        passing = chunk_states + (2 + share.cp) * edges
        return Cost(
            saved=rotated + edges + 2 * values,
            forward=rotated + values + max(passing, values),
            # The gradients of the gate, the output, q, k and v.
            backward=2 * rotated + edges + 3 * values + passing,
        )

    def keepable(self, share: Share) -> list[Keepable]:
        size = share.columns(self.mixed_size // share.tp) + self._summary_bytes(share)
        return [Keepable("scan", size, share.flops(self._scan_flops)), *super().keepable(share)]

    def exchanges(self, share: Share) -> list[Exchange]:
        if share.cp == 1:
            return super().exchanges(share)
        summaries = (share.cp - 1) * self._summary_bytes(share)
        queries = share.flops(self._scan_flops)  # their gradient needs nothing from other ranks
        scans = [Exchange("cp", summaries, serves="scan"), Exchange("cp", summaries, queries, backward=True)]
        return super().exchanges(share) + scans

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        return undivided("retention heads", self.heads, tp)

    @property
    def _scan_flops(self) -> int:
        return 4 * self.mixed_size * self.key_dim  # the state is written, and read by the query

    def _summary_bytes(self, share: Share) -> int:
        """Of all this rank's blocks and heads. A single rank has none."""
        return (share.cp > 1) * share.blocks * self.heads // share.tp * 4 * self.key_dim * (self.value_dim + 1)
