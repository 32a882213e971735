"""AdamW over a rank's parameter shards, a bounded piece at a time.

It does what Megatron otherwise asks of Transformer Engine's optimizer: it owns the float32 master weights, reads
gradients from `decoupled_grad`, and can keep its moments in 16 bits. Its state may live on the host, and is then
streamed through the device, which is faster than computing on the host.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from slimecp.planner.pieces import OPTIMIZER_PIECE
from slimecp.trainer.pinned import copy_all, host_zeros_like, wait_for_copies

STATE_NAMES = ("master", "exp_avg", "exp_avg_sq")


class PiecewiseAdamW(torch.optim.Optimizer):
    def __init__(
        self, param_groups: list[dict[str, Any]], moment_dtypes: tuple[torch.dtype, torch.dtype], on_host: bool
    ) -> None:
        super().__init__(param_groups, {})
        self.steps = 0
        self.gradient_scale = 1.0  # clipping, applied piece by piece
        self._on_host = on_host
        self._parking: list[Tensor] = []  # the state's place on the host, kept from one move to the next
        shards = list(self._shards())
        narrow = [shard for shard in shards if shard.dtype != torch.float32]  # a float32 shard is its own master
        kinds = zip(STATE_NAMES, (narrow, shards, shards), (torch.float32, *moment_dtypes), strict=True)
        for name, owners, dtype in kinds:
            for shard, tensor in zip(owners, self._new_state(owners, dtype), strict=True):
                self.state[shard][name] = tensor.copy_(shard) if name == "master" else tensor

    def state_of(self, shard: Tensor) -> dict[str, Tensor]:
        return {name: self.state[shard].get(name, shard) for name in STATE_NAMES}

    def reset_moments(self) -> None:
        self.steps = 0
        for state in self.state.values():
            state["exp_avg"].zero_()
            state["exp_avg_sq"].zero_()

    def move_state(self, device: torch.device) -> None:
        places = [(state, name) for state in self.state.values() for name in state]
        tensors = [state[name] for state, name in places]
        if self._on_host or all(tensor.device == device for tensor in tensors):
            return
        if device.type == "cpu":
            moved = self._parking = self._parking or host_zeros_like(tensors)
        else:
            moved = [torch.empty_like(tensor, device=device) for tensor in tensors]
        copy_all(moved, tensors)
        for (state, name), tensor in zip(places, moved, strict=True):
            state[name] = tensor

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.steps += 1
        for group in self.param_groups:
            for shard in group["params"]:
                # Copies of a weight on other ranks, and a resumed run, must draw the same rounding.
                generator = torch.Generator(shard.device).manual_seed(hash((self.steps, len(shard))))
                tensors = (shard, shard.decoupled_grad, *self.state_of(shard).values())
                for weights, gradient, *state in zip(*(t.split(OPTIMIZER_PIECE) for t in tensors), strict=True):
                    self._update(group, weights, gradient, state, generator)
        if self._on_host:
            wait_for_copies(list(self._shards()))

    def _update(
        self, group: dict[str, Any], weights: Tensor, gradient: Tensor, state: list[Tensor], generator: torch.Generator
    ) -> None:
        master, exp_avg, exp_avg_sq = working = [t.to(weights.device, non_blocking=True).float() for t in state]
        if self.gradient_scale != 1:
            gradient.mul_(self.gradient_scale)
        adamw(
            [master],
            [gradient],
            [exp_avg],
            [exp_avg_sq],
            [],
            [master.new_full((), self.steps - 1)],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )
        if weights.dtype != torch.float32:
            weights.copy_(master)
        for stored, value in zip(state, working, strict=True):
            if stored is not value:
                rounded = value if stored.dtype == torch.float32 else _round_at_random(value, generator)
                stored.copy_(rounded, non_blocking=True)

    def _shards(self) -> Iterator[Tensor]:
        return (shard for group in self.param_groups for shard in group["params"])

    def _new_state(self, shards: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        if self._on_host:
            return host_zeros_like(shards, dtype)
        return [torch.zeros_like(shard, dtype=dtype) for shard in shards]


def _round_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """To bfloat16, without bias. Rounding to nearest would freeze a moment that moves by under 0.4% a step."""
    bits = values.view(torch.int32)
    bits += torch.empty_like(bits).random_(0, 1 << 16, generator=generator)
    return bits.bitwise_and_(-(1 << 16)).view(torch.float32).bfloat16()
