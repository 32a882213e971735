"""How a mixture of experts chooses each token's experts, and weighs them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from slimecp.blocks.table import Entry, HfTensor, Split


@dataclass(frozen=True)
class Router(ABC):
    """Every kind starts from one logit for each expert. `slimecp.models.router` has a module for each."""

    def entries(self, prefix: str, experts: int, hidden_size: int) -> list[Entry]:
        """`prefix` begins its block's tensors' names. Its parameters lie under `mlp.router.`, named as Megatron's."""
        weight = HfTensor(f"{prefix}gate.weight", (experts, hidden_size))
        return [Entry.stacking("mlp.router.weight", Split.NONE, weight)]

    @abstractmethod
    def shape_flags(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class SoftmaxRouter(Router):
    normalized: bool  # the weights of a token's chosen experts add up to one

    def shape_flags(self) -> dict[str, Any]:
        return {"moe_router_score_function": "softmax", "moe_router_pre_softmax": not self.normalized}


@dataclass(frozen=True)
class SigmoidRouter(Router):
    """DeepSeek-V3's. A constant bias for each expert steers the choice, and has no part in the weights."""

    normalized: bool = True
    scale: float = 1.0  # of the weights, after they are normalised
    groups: int = 1  # of consecutive experts. A group scores the sum of its two best
    chosen_groups: int = 1  # the best so many hold all of a token's experts
    bias_name: str = "gate.e_score_correction_bias"

    def entries(self, prefix: str, experts: int, hidden_size: int) -> list[Entry]:
        tensor = HfTensor(prefix + self.bias_name, (experts,))
        bias = Entry.stacking("mlp.router.expert_bias", Split.NONE, tensor, float32=True)
        return [*super().entries(prefix, experts, hidden_size), replace(bias, constant=True)]

    def shape_flags(self) -> dict[str, Any]:
        return {
            "moe_router_score_function": "sigmoid",
            "moe_router_pre_softmax": True,  # Megatron reads it only for a softmax
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": self.scale,
            "moe_router_num_groups": self.groups,
            "moe_router_group_topk": self.chosen_groups,
        }
