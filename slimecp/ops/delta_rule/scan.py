"""What a back end of the delta rule provides. It sees tensors and spans, never a process group."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.delta_rule.spans import SpanPlan

NORM_EPS = 1e-6
# exp(-30) is below fp32 resolution, and a floor keeps the differences of summed log-decays accurate.
MIN_LOG_DECAY = -30.0


class Inputs(NamedTuple):
    """The op's arguments, or their gradients."""

    q: Tensor  # [T, Hk, Dk]
    k: Tensor  # [T, Hk, Dk]
    v: Tensor  # [T, Hv, Dv]
    g: Tensor  # [T, Hv]
    beta: Tensor  # [T, Hv]


class Scan(ABC):
    """One forward or one backward pass; its methods are called in the order they appear.

    Summaries are fp32 [slots, Hv, Dk, Dv + Dk], holding B and then M. A back end may use that memory transposed.
    Backward replaces B with the gradient that the span's own outputs send to its incoming state, and keeps M. Parts
    that no link refers to stay unwritten.
    """

    def __init__(self, inputs: Inputs, plan: SpanPlan, saved: tuple[Tensor, ...] = ()) -> None:
        self.inputs, self.plan = inputs, plan
        self.saved = saved  # what forward leaves for backward
        _, self.key_heads, self.key_dim = inputs.k.shape
        _, self.value_heads, self.value_dim = inputs.v.shape

    @abstractmethod
    def summarise_fwd(self, summaries: Tensor) -> None: ...

    @abstractmethod
    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor: ...

    def keep(self, summaries: Tensor) -> Tensor:
        """What backward needs of the summaries: the transitions."""
        return summaries[..., self.value_dim :].clone()

    def restore(self, kept: Tensor) -> Tensor:
        return F.pad(kept, (self.value_dim, 0))

    @abstractmethod
    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None: ...

    def recompute(self) -> None:  # noqa: B027
        """Work that can proceed while the summaries travel."""

    @abstractmethod
    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> Inputs: ...

    def new_states(self, count: int, columns: int) -> Tensor:
        v = self.inputs.v
        return v.new_empty(count, self.value_heads, self.key_dim, columns, dtype=accumulator_dtype(v))

    def edge_states(self, gathered: Tensor, *, reverse: bool) -> Tensor:
        """Per block, the state that other blocks hand to it, or the gradient. In torch, for plans without splits."""
        states = self.new_states(self.plan.shared_slots, self.value_dim)
        for span in self.plan.spans:
            if links := span.links(reverse):
                state = gathered[~links[0], ..., : self.value_dim]
                for link in links[1:]:
                    offset, transition = gathered[~link].split([self.value_dim, self.key_dim], dim=-1)
                    state = torch.baddbmm(offset, transition.mT if reverse else transition, state)
                states[span.slot] = state
        return states
