"""How a mixture of experts chooses each token's experts, and weighs them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from slimecp.blocks.table import Entry, HfTensor, Split


@dataclass(frozen=True)
class Router(ABC):
    """Every kind starts from one logit for each expert. `slimecp.models.router` has a module for each."""

    def entries(self, prefix: str, experts: int, hidden_size: int) -> list[Entry]:
        """Its parameters lie under `mlp.router.`, as Megatron's do, and must have the names of those."""
        weight = HfTensor(f"{prefix}mlp.gate.weight", (experts, hidden_size))
        return [Entry.stacking("mlp.router.weight", Split.NONE, weight)]

    @abstractmethod
    def shape_flags(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class SoftmaxRouter(Router):
    normalized: bool  # the weights of a token's chosen experts add up to one

    def shape_flags(self) -> dict[str, Any]:
        return {"moe_router_score_function": "softmax"}
