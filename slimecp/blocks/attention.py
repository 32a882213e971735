"""Full causal attention with grouped queries and rotary positions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from slimecp.blocks.megatron_names import NORM, MegatronName
from slimecp.blocks.share import Share
from slimecp.blocks.spec import CacheBytes, Cost, Exchange, Keepable, Mixer, Serving, undivided
from slimecp.blocks.table import Entry, HfTensor, Split


@dataclass(frozen=True)
class Attention(Mixer):
    kind = "full_attention"
    module = "self_attn"

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    qkv_bias: bool = False
    gated: bool = False  # each head's output is scaled by a sigmoid, projected beside its query
    spanning_norms: bool = False  # in place of `qk_norm`'s for each head: one of all queries, and one of all keys
    pairs: Literal["halves", "neighbours"] | None = "halves"  # the columns that turn together; None turns none
    stored_as: str = "self_attn"  # its module's name on disk

    def __post_init__(self) -> None:
        if self.qk_norm and not self.pairs:
            raise ValueError("each head's norm is fused with its rotation, and is not implemented without one")

    @property
    def mixed_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        kv_size = self.kv_heads * self.head_dim
        return self.mixed_size * (1 + self.gated), kv_size, kv_size

    @property
    def projected_size(self) -> int:
        return sum(self.qkv_sizes)

    @property
    def pair_flops(self) -> int:
        return 4 * self.mixed_size  # once for the score and once for the value

    def entries(self, prefix: str) -> list[Entry]:
        prefix += self.stored_as

        def fused(kind: str, *columns: int) -> Entry:
            sizes = zip("qkv", self.qkv_sizes, strict=True)
            tensors = (HfTensor(f"{prefix}.{name}_proj.{kind}", (size, *columns)) for name, size in sizes)
            return Entry.stacking(f"self_attn.qkv_proj.{kind}", Split.ROWS, *tensors)

        def weight(name: str, split: Split, *shape: int) -> Entry:
            return Entry.stacking(f"self_attn.{name}.weight", split, HfTensor(f"{prefix}.{name}.weight", shape))

        entries = [
            fused("weight", self.hidden_size),
            weight("o_proj", Split.COLUMNS, self.hidden_size, self.mixed_size),
        ]
        if self.qkv_bias:
            entries.append(fused("bias"))
        if self.qk_norm:
            entries += [weight(f"{name}_norm", Split.NONE, self.head_dim) for name in "qk"]
        if self.spanning_norms:
            entries += [weight("q_norm", Split.ROWS, self.mixed_size), weight("k_norm", Split.ROWS, self.qkv_sizes[1])]
        return entries

    def megatron_names(self) -> dict[str, MegatronName]:
        rows, norm = self._megatron_rows(), "norm" if self.spanning_norms else "layernorm"
        return {
            NORM: MegatronName("self_attention.linear_qkv.layer_norm_weight"),
            "self_attn.qkv_proj.weight": MegatronName("self_attention.linear_qkv.weight", row_starts=rows),
            "self_attn.qkv_proj.bias": MegatronName("self_attention.linear_qkv.bias", row_starts=rows),
            "self_attn.o_proj.weight": MegatronName("self_attention.linear_proj.weight"),
            "self_attn.q_norm.weight": MegatronName(f"self_attention.q_{norm}.weight"),
            "self_attn.k_norm.weight": MegatronName(f"self_attention.k_{norm}.weight"),
        }

    def shape_flags(self) -> dict[str, Any]:
        return {
            "num_attention_heads": self.heads,
            "num_query_groups": self.kv_heads,
            "kv_channels": self.head_dim,
            "add_qkv_bias": self.qkv_bias,
            "qk_layernorm": self.qk_norm or self.spanning_norms,
            "rotary_interleaved": self.pairs == "neighbours",
            "attention_output_gate": self.gated,
        } | ({} if self.pairs else {"position_embedding_type": "none", "use_rotary_position_embeddings": False})

    def engine_cache(self, serving: Serving) -> CacheBytes:
        return CacheBytes(token=2 * self._kv_size(serving.ranks) * serving.kv_width, request=0)

    def core_memory(self, share: Share) -> Cost:
        query_size, kv_size = self.mixed_size // share.tp, self._kv_size(share.tp)
        queries, keys = share.columns(query_size), share.columns(kv_size)
        gate = queries if self.gated else 0  # the gated output; in backward, the gate's gradient
        inputs = queries + keys * (3 if share.tp > self.kv_heads else 1)  # rotated; k and v of a head that ranks share
        if not (self.pairs or self.qk_norm):  # the kernel reads the projection itself
            inputs -= queries + keys
        inputs += 2 * keys * self.spanning_norms  # v, which is copied to lie beside the normed k
        normed = queries * self.spanning_norms  # before they are rotated
        whole_stream = 2 * keys * share.cp if share.cp > 1 else 0
        # FlashAttention sums dQ in float32, and under grouped queries holds dK and dV for every query head.
        visible = 2 * share.width * share.visible_keys * (kv_size + (query_size if query_size > kv_size else 0))
        kernel = visible + queries * (share.width + 4) // (share.width * share.blocks)
        exchange = queries + whole_stream * (share.width + 4) // share.width if share.cp > 1 else 0
        return Cost(
            saved=inputs + queries + gate,
            forward=inputs + max(2 * whole_stream, whole_stream + 2 * queries, queries + gate) + normed,
            backward=inputs + 2 * queries + gate + kernel + exchange,
        )

    def keepable(self, share: Share) -> list[Keepable]:
        size = share.columns(self.mixed_size // share.tp) + 4 * share.tokens * self.heads // share.tp  # and log-sums
        return [Keepable("attention", size, share.flops(0, self.pair_flops), always=True), *super().keepable(share)]

    def exchanges(self, share: Share) -> list[Exchange]:
        exchanges = super().exchanges(share)
        if share.tp > self.kv_heads:
            slices = share.columns(2 * self.kv_heads * self.head_dim) * (share.tp - 1) // share.tp
            exchanges += [Exchange("tp", slices, serves="kv_heads"), Exchange("tp", slices, backward=True)]
        if share.cp > 1:
            others = share.columns(2 * self._kv_size(share.tp)) * (share.cp - 1)
            own_keys = share.flops(0, self.pair_flops) / share.cp
            exchanges += [
                Exchange("cp", others, own_keys, serves="attention"),
                # Backward costs twice the forward. The first block has a quarter of it, and the second the rest.
                Exchange("cp", others, own_keys / 2, backward=True),
                Exchange("cp", others * 4 // share.width, own_keys * 3 / 2, backward=True),  # dK and dV, in float32
            ]
        return exchanges

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        yield from undivided("attention heads", self.heads, tp)
        if self.kv_heads % tp and tp % self.kv_heads:
            yield f"--tensor-model-parallel-size {tp} must divide the {self.kv_heads} KV heads or be a multiple of them"

    def _kv_size(self, ranks: int) -> int:
        return max(self.kv_heads // ranks, 1) * self.head_dim

    def _megatron_rows(self) -> tuple[tuple[int, ...], ...]:
        """Each KV group holds its queries, their gates, k and v. Hugging Face puts each gate right after its query."""
        queries, kinds = self.heads // self.kv_heads, 1 + self.gated
        in_group = queries * kinds + 2
        q = [gate * queries + query for query in range(queries) for gate in range(kinds)]
        return tuple(
            tuple((group * in_group + head) * self.head_dim for group in range(self.kv_heads) for head in heads)
            for heads in (q, [in_group - 2], [in_group - 1])
        )
