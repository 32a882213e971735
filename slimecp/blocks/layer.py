"""A decoder layer: its blocks in order, each behind a norm and beside a residual."""

from dataclasses import dataclass
from functools import cached_property

from slimecp.blocks.megatron_names import NORM, MegatronName
from slimecp.blocks.share import Share
from slimecp.blocks.spec import Cost, Exchange, Keepable, Spec
from slimecp.blocks.table import Entry

_NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclass(frozen=True, init=False)
class Layer:
    blocks: tuple[Spec, ...]

    def __init__(self, *blocks: Spec) -> None:
        # Two of a sort would give their results the same names, by which recomputation tells them apart.
        if not 0 < len({block.unread for block in blocks}) == len(blocks) <= len(_NORMS):
            raise ValueError("a layer has a mixer, a feed-forward block, or one of each")
        object.__setattr__(self, "blocks", blocks)

    @property
    def norms(self) -> tuple[str, ...]:
        """For each block, the attribute of the layer's module that holds its norm."""
        return _NORMS[: len(self.blocks)]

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
        """Those of its blocks, without the norms."""
        return [entry for block in self.blocks for entry in block.entries(prefix)]

    @cached_property
    def megatron_names(self) -> dict[str, MegatronName]:
        return {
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
            saved += cost.saved
        return Cost(saved, forward, backward)

    def keepable(self, share: Share) -> list[Keepable]:
        unread = self.blocks[-1].unread
        return [item for block in self.blocks for item in block.keepable(share) if item.name != unread]

    def exchanges(self, share: Share) -> list[Exchange]:
        return [exchange for block in self.blocks for exchange in block.exchanges(share)]
