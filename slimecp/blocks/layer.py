"""A decoder layer: its blocks in order, each behind a norm and beside a residual."""

from dataclasses import dataclass
from functools import cached_property

from slimecp.blocks.megatron_names import NORM, MegatronName
from slimecp.blocks.share import Share
from slimecp.blocks.spec import Cost, Exchange, Keepable, Spec
from slimecp.blocks.table import Entry, Split, same_name

_NORMS = ("input_layernorm", "post_attention_layernorm")
_OUTPUT_NORMS = ("post_self_attn_layernorm", "post_mlp_layernorm")  # also their names on disk and in Megatron


@dataclass(frozen=True, init=False)
class Layer:
    blocks: tuple[Spec, ...]
    output_norms: tuple[str, ...]  # if each block has a norm after it too, their attributes in the layer's module

    def __init__(self, *blocks: Spec, norms_outputs: bool = False) -> None:
        # Two of a sort would give their results the same names, by which recomputation tells them apart.
        if not 0 < len({block.unread for block in blocks}) == len(blocks) <= len(_NORMS):
            raise ValueError("a layer has a mixer, a feed-forward block, or one of each")
        object.__setattr__(self, "blocks", blocks)
        object.__setattr__(self, "output_norms", _OUTPUT_NORMS[: len(blocks) * norms_outputs])

    @property
    def norms(self) -> tuple[str, ...]:
        """For each block, the attribute of the layer's module that holds its norm."""
        return _NORMS[: len(self.blocks)]

    @property
    def unread(self) -> frozenset[str]:
        """The result, if any, that a recomputation which ends with this layer can skip. A norm's gradient reads it."""
        return frozenset(() if self.output_norms else {self.blocks[-1].unread})

    @property
    def unread_flops(self) -> int:
        return self.blocks[-1].unread_flops if self.unread else 0

    def find[Kind](self, kind: type[Kind]) -> Kind | None:
        return next((block for block in self.blocks if isinstance(block, kind)), None)

    @property
    def token_flops(self) -> int:
        return sum(block.token_flops for block in self.blocks)

    @property
    def pair_flops(self) -> int:
        return sum(block.pair_flops for block in self.blocks)

    @property
    def host_seconds(self) -> float:
        return sum(block.host_seconds for block in self.blocks)

    def entries(self, prefix: str) -> list[Entry]:
        """Those of its blocks, without the norms before them."""
        size = self.blocks[0].hidden_size
        after = [same_name(prefix, f"{norm}.weight", Split.NONE, size) for norm in self.output_norms]
        return [entry for block in self.blocks for entry in block.entries(prefix)] + after

    @cached_property
    def megatron_names(self) -> dict[str, MegatronName]:
        return {f"{norm}.weight": MegatronName(f"{norm}.weight") for norm in self.output_norms} | {
            f"{norm}.weight" if parameter == NORM else parameter: name
            for norm, block in zip(self.norms, self.blocks, strict=True)
            for parameter, name in block.megatron_names().items()
        }

    def memory(self, share: Share) -> Cost:
        """The layer's input is included; the gradient of its output is not."""
        stream, saved, forward, backward = share.stream, 0, 0, 0
        for position, block in enumerate(self.blocks, 1):
            cost = block.memory(share)
            saved += 2 * stream  # its input and that input's norm
            forward = max(forward, (2 + (position > 1)) * stream + cost.forward)  # the layer's input stays alive
            backward = max(backward, saved + cost.backward + stream * (position < len(self.blocks)))
            saved += cost.saved + stream * bool(self.output_norms)
        return Cost(saved, forward, backward)

    def keepable(self, share: Share) -> list[Keepable]:
        return [item for block in self.blocks for item in block.keepable(share) if item.name not in self.unread]

    def exchanges(self, share: Share) -> list[Exchange]:
        return [exchange for block in self.blocks for exchange in block.exchanges(share)]
