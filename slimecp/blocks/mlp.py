"""A feed-forward block, gated or not, with its width split over TP."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slimecp.blocks.megatron_names import NORM, MegatronName
from slimecp.blocks.share import Share
from slimecp.blocks.spec import Cost, Exchange, FeedForward, Keepable, projection_exchanges, undivided
from slimecp.blocks.table import Entry, HfTensor, Split

NORM_KEYS = ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight")  # inside the projection, or apart


@dataclass(frozen=True)
class Mlp(FeedForward):
    unread = "mlp_out"

    size: int
    tensors: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")  # the first is activated
    activation: str = (
        "silu"  # its name in torch.nn.functional; or "relu2", its square, which has no gate and two tensors
    )

    @property
    def projected_size(self) -> int:
        """The width that the first product gives."""
        return (len(self.tensors) - 1) * self.size

    @property
    def token_flops(self) -> int:
        return 2 * self.hidden_size * (self.projected_size + self.size)

    @property
    def unread_flops(self) -> int:
        return 2 * self.hidden_size * self.size

    def entries(self, prefix: str, module: str = "mlp.") -> list[Entry]:
        *inputs, output = (f"{prefix}{name}.weight" for name in self.tensors)
        parts = tuple((HfTensor(name, (self.size, self.hidden_size)).rows(),) for name in inputs)
        if len(set(inputs)) < len(inputs):  # one tensor holds both, in that order
            both = HfTensor(inputs[0], (2 * self.size, self.hidden_size))
            parts = (both.rows(0, self.size),), (both.rows(self.size, self.size),)
        down = HfTensor(output, (self.hidden_size, self.size))
        return [
            Entry(f"{module}linear_fc1.weight", Split.ROWS, parts),
            Entry.stacking(f"{module}linear_fc2.weight", Split.COLUMNS, down),
        ]

    def megatron_names(self) -> dict[str, MegatronName]:
        names = {entry.parameter: MegatronName(entry.parameter) for entry in self.entries("")}
        return names | {NORM: MegatronName("mlp.linear_fc1.layer_norm_weight", NORM_KEYS)}

    def shape_flags(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.size} | activation_flags(self.activation)

    def memory(self, share: Share) -> Cost:
        inner, projected = (share.columns(size // share.tp) for size in (self.size, self.projected_size))
        saved = projected + inner  # before the activation, and after
        gathered, scattered = (share.gathered, share.stream) if share.sequence_parallel else (0, 0)
        return Cost(
            saved=saved,
            forward=max(saved, inner + share.gathered + 2 * scattered, projected + gathered),
            backward=max(
                saved + inner + gathered, saved + projected, projected + share.gathered + gathered + scattered
            ),
        )

    def keepable(self, share: Share) -> list[Keepable]:
        size = share.columns(self.projected_size // share.tp)
        return [Keepable("mlp_in", size, share.flops(self.token_flops - self.unread_flops))]

    def exchanges(self, share: Share) -> list[Exchange]:
        return projection_exchanges(share, "mlp", self.projected_size, self.size)

    def split_problems(self, tp: int, ep: int) -> Iterator[str]:
        return undivided("MLP width", self.size, tp)


def activation_flags(activation: str) -> dict[str, Any]:
    return {"swiglu": activation == "silu", "squared_relu": activation == "relu2"}
