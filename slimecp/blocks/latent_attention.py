"""DeepSeek's latent attention (MLA): all heads' keys and values are expanded from one narrow latent for each token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from slimecp.blocks.megatron_names import NORM, MegatronName
from slimecp.blocks.share import Share
from slimecp.blocks.spec import CacheBytes, Cost, Exchange, Keepable, Mixer, Serving, undivided
from slimecp.blocks.table import Entry, Split, same_name, whole_projection


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """A key is a head's own columns and then those that all heads share. Only the shared ones are rotated."""

    kind = "full_attention"
    module = "self_attn"
    host_seconds = 1.2e-3

    heads: int
    query_rank: int | None  # of the queries' own latent, if they have one
    latent_rank: int
    own_dim: int
    shared_dim: int
    value_dim: int
    pairs: Literal["neighbours", "halves"] | None = "neighbours"  # the columns that turn together; None turns none

    @property
    def key_dim(self) -> int:
        return self.own_dim + self.shared_dim

    @property
    def latent_size(self) -> int:
        """All that a token offers to later ones."""
        return self.latent_rank + self.shared_dim

    @property
    def projected_size(self) -> int:
        return self.heads * self.key_dim

    @property
    def expanded_size(self) -> int:
        return self.heads * (self.own_dim + self.value_dim)

    @property
    def mixed_size(self) -> int:
        return self.heads * self.value_dim

    @property
    def token_flops(self) -> int:
        expansion = 2 * self.latent_rank * self.expanded_size
        return self._latent_flops + self._query_flops + expansion + self.unread_flops

    @property
    def pair_flops(self) -> int:
        return 2 * (self.projected_size + self.mixed_size)

    def entries(self, prefix: str) -> list[Entry]:
        def weight(name: str, split: Split, *shape: int) -> Entry:
            return same_name(prefix, f"self_attn.{name}.weight", split, *shape)

        def narrowing(name: str, size: int) -> Entry:
            return whole_projection(prefix, f"self_attn.{name}.weight", size, self.hidden_size)

        # SGLang joins the two narrowing projections, and a sync keeps them in one bucket only as neighbours.
        entries = [narrowing("q_a_proj", self.query_rank)] if self.query_rank else []
        entries += [
            narrowing("kv_a_proj_with_mqa", self.latent_size),
            weight("kv_a_layernorm", Split.NONE, self.latent_rank),
            weight("kv_b_proj", Split.ROWS, self.expanded_size, self.latent_rank),
            weight("q_b_proj" if self.query_rank else "q_proj", Split.ROWS, self.projected_size, self._query_inputs),
            weight("o_proj", Split.COLUMNS, self.hidden_size, self.mixed_size),
        ]
        return entries + ([weight("q_a_layernorm", Split.NONE, self.query_rank)] if self.query_rank else [])

    def megatron_names(self) -> dict[str, MegatronName]:
        def norm(of: str) -> MegatronName:
            name = f"self_attention.linear_{of}_up_proj.layer_norm_weight"
            return MegatronName(name, (name, f"self_attention.{of}_layernorm.weight"))

        projections = {"q_proj": "q_proj", "q_a_proj": "q_down_proj", "q_b_proj": "q_up_proj", "o_proj": "proj"}
        projections |= {"kv_a_proj_with_mqa": "kv_down_proj", "kv_b_proj": "kv_up_proj"}
        return {
            NORM: MegatronName("input_layernorm.weight"),
            **{f"self_attn.{of}_a_layernorm.weight": norm(of) for of in ("q", "kv")},
            **{
                f"self_attn.{ours}.weight": MegatronName(f"self_attention.linear_{theirs}.weight")
                for ours, theirs in projections.items()
            },
        }

    def shape_flags(self) -> dict[str, Any]:
        return {
            "multi_latent_attention": True,
            "num_attention_heads": self.heads,
            "num_query_groups": self.heads,
            "kv_channels": self.own_dim,
            "q_lora_rank": self.query_rank,
            "kv_lora_rank": self.latent_rank,
            "qk_head_dim": self.own_dim,
            "qk_pos_emb_head_dim": self.shared_dim,
            "v_head_dim": self.value_dim,
            "qk_layernorm": True,  # here it means the latents' norms
        } | ({} if self.pairs else {"position_embedding_type": "none", "use_rotary_position_embeddings": False})

    def engine_cache(self, serving: Serving) -> CacheBytes:
        return CacheBytes(token=self.latent_size * serving.kv_width, request=0)  # whole on every rank

    def core_memory(self, share: Share) -> Cost:
        """Values are taken to be padded to the keys' width, which the newest kernels need not do."""
        queries, out = (share.columns(size // share.tp) for size in (self.projected_size, self.mixed_size))
        latents, wide = share.columns(self.latent_size), max(queries, out)
        padded = wide if self.key_dim != self.value_dim else 0
        # One call's keys, the expansion of which its values are a view, and the padded copy.
        keys = queries + share.columns(self.expanded_size // share.tp) + padded
        gathered = latents * share.cp * (share.cp > 1)
        in_float32 = 4 // share.width
        # In backward: dK and dV; and for a block's queries dQ, its sum in float32, and two padded copies.
        kernel = 2 * wide + ((1 + in_float32) * wide + 2 * padded) // share.blocks
        return Cost(
            saved=queries + latents + out,
            forward=queries * bool(self.pairs) + gathered + out + keys + (wide + padded) // share.blocks,
            backward=2 * (queries + out) + (1 + in_float32) * (latents + gathered) + keys + kernel,
        )

    def memory(self, share: Share) -> Cost:
        core, queries = self.core_memory(share), share.columns(self.projected_size // share.tp)
        # Each latent's norm keeps its input, and the queries' projection its own.
        narrow = share.width * share.own_tokens * (2 * (self.query_rank or 0) + self.latent_rank)
        inputs = queries + share.columns(self.latent_size)
        return Cost(
            saved=narrow + core.saved,
            forward=max(inputs + core.forward, share.columns(self.mixed_size // share.tp) + 2 * share.gathered),
            backward=narrow + core.backward + inputs * share.drops_cores,
        )

    def keepable(self, share: Share) -> list[Keepable]:
        out = share.columns(self.mixed_size // share.tp) + 4 * share.tokens * self.heads // share.tp  # and log-sums
        expansion = 2 * self.latent_rank * self.expanded_size
        latents = share.width * share.own_tokens * ((self.query_rank or 0) + self.latent_size)
        return [
            Keepable("attention", out, share.flops(expansion, self.pair_flops), always=True),
            Keepable("latents", latents, share.flops(self._latent_flops)),
            Keepable("mixer_in", share.columns(self.projected_size // share.tp), share.flops(self._query_flops)),
            Keepable("mixer_out", share.stream, share.flops(self.unread_flops)),
        ]

    def exchanges(self, share: Share) -> list[Exchange]:
        exchanges = self._tensor_parallel_exchanges(share) if share.tp > 1 else []
        if share.cp > 1:
            others = share.columns(self.latent_size) * (share.cp - 1)
            own_keys = share.flops(0, self.pair_flops) / share.cp
            exchanges += [
                Exchange("cp", others, own_keys, serves="attention"),
                Exchange("cp", others, own_keys / 2, backward=True),
                Exchange("cp", others * 4 // share.width, own_keys * 3 / 2, backward=True),  # in float32
            ]
        return exchanges

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        return undivided("attention heads", self.heads, tp)

    @property
    def _query_inputs(self) -> int:
        return self.query_rank or self.hidden_size

    @property
    def _query_flops(self) -> int:
        return 2 * self._query_inputs * self.projected_size

    @property
    def _latent_flops(self) -> int:
        return 2 * self.hidden_size * ((self.query_rank or 0) + self.latent_size)

    def _tensor_parallel_exchanges(self, share: Share) -> list[Exchange]:
        """On the way in, only latents cross the ranks."""
        widths = self._query_inputs, self.latent_size, self.hidden_size
        queries, latents, out = (share.columns(width) * (share.tp - 1) // share.tp for width in widths)
        first, last = share.flops(self._query_flops), share.flops(self.unread_flops)
        if not share.sequence_parallel:
            return [
                Exchange("tp", 2 * out, serves="mixer_out"),
                Exchange("tp", 2 * queries, first, backward=True),
                Exchange("tp", 2 * latents, backward=True),
            ]
        return [
            Exchange("tp", queries, first / share.tp, serves="mixer_in"),
            Exchange("tp", latents),
            Exchange("tp", out, last / share.tp, serves="mixer_out"),
            Exchange("tp", out, last / share.tp, backward=True),
            Exchange("tp", latents, backward=True),
            *[Exchange("tp", queries, first, backward=True)] * 2,
        ]
