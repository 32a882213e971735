"""Megatron's gradient buffers, distributed optimizer and schedule, around our AdamW."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.config import Config
from slimecp.planner.pieces import OPTIMIZER_PIECE
from slimecp.trainer.adamw import PiecewiseAdamW

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class _InnerMastersConfig(OptimizerConfig):
    """Leaves the master weights to the inner optimizer. Megatron's own switch for that demands Transformer Engine."""

    use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True


@dataclass(frozen=True)
class OwnedRange:
    """The run of a flattened parameter that this rank updates, with the optimizer's state for it."""

    parameter: Tensor
    start: int
    weights: Tensor
    state: dict[str, Tensor]


def with_gradient_buffers(model: nn.Module, groups: ProcessGroupCollection) -> DistributedDataParallel:
    options = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    layout = DistributedOptimizer.compute_full_param_layout(
        trained, None, groups.dp_cp.size(), options, groups.expt_dp.size()
    )
    return DistributedDataParallel(model.config, options, model, full_param_layout=layout)


class Optimizer:
    def __init__(self, config: Config, model: DistributedDataParallel, device: torch.device) -> None:
        self._model, self._device = model, device
        options = self._options = config.optimizer
        megatron_options = _InnerMastersConfig(
            lr=options.lr,
            min_lr=options.min_lr,
            weight_decay=options.weight_decay,
            adam_beta1=options.adam_beta1,
            adam_beta2=options.adam_beta2,
            adam_eps=options.adam_eps,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self._megatron = get_megatron_optimizer(megatron_options, [model])
        self._parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        moment_dtypes = (_DTYPES[options.exp_avg_dtype], _DTYPES[options.exp_avg_sq_dtype])
        for part in self._parts:
            part.optimizer = PiecewiseAdamW(part.optimizer.param_groups, moment_dtypes, options.optimizer_cpu_offload)
        self._schedule = OptimizerParamScheduler(
            self._megatron,
            init_lr=options.lr_warmup_init,
            max_lr=options.lr,
            min_lr=options.min_lr,
            lr_warmup_steps=options.warmup_steps,
            lr_decay_steps=max(options.lr_decay_iters, options.warmup_steps + 1),  # a job may take no step
            lr_decay_style=options.lr_decay_style,
            start_wd=options.weight_decay,
            end_wd=options.weight_decay,
            wd_incr_steps=1,
            wd_incr_style="constant",
            wsd_decay_steps=options.lr_wsd_decay_iters,
            lr_wsd_decay_style=options.lr_wsd_decay_style,
        )

    @property
    def learning_rates(self) -> list[float]:
        return [group["lr"] for group in self._megatron.param_groups]

    @property
    def schedule_steps(self) -> int:
        return self._schedule.num_steps

    @property
    def adam_steps(self) -> int:
        return self._parts[0].optimizer.steps if self._parts else 0

    def resume_at(self, schedule_steps: int, adam_steps: int) -> None:
        self._schedule.step(schedule_steps - self._schedule.num_steps)
        for part in self._parts:
            part.optimizer.steps = adam_steps

    @property
    def as_megatron_has_it(self) -> tuple[Any, OptimizerParamScheduler]:
        return self._megatron, self._schedule

    def reset_moments(self) -> None:
        for part in self._parts:
            part.optimizer.reset_moments()

    def zero_gradients(self) -> None:
        self._model.zero_grad_buffer()

    def reduce_gradients(self) -> Tensor:
        """Sums the gradients over the ranks that share each weight, and returns their global norm."""
        for parameter in self._model.parameters():  # Megatron's own sum over TP copies, which suits only small ones
            if parameter.requires_grad and getattr(parameter, "is_summed_in_place", False):
                dist.all_reduce(parameter.main_grad, group=self._model.tp_group)
        finalize_model_grads([self._model])
        self._megatron.prepare_grads()
        # A float32 sum of squares over a whole embedding loses digits, so norms are taken in pieces.
        gradients = [gradient for part in self._parts for gradient in part.get_grads_for_grad_norm()]
        pieces = [piece for gradient in gradients for piece in gradient.split(OPTIMIZER_PIECE)]
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        if pieces:
            squares += torch.stack(torch._foreach_norm(pieces)).double().square().sum()
        dist.all_reduce(squares)
        return squares.sqrt()

    def step(self, gradient_norm: float, scale: float = 1.0) -> bool:
        """Scales, clips and applies the gradients. Their scaled norm, alike on all ranks, skips it if not finite."""
        if not math.isfinite(gradient_norm):
            return False
        limit = self._options.clip_grad
        for part in self._parts:
            part.optimizer.gradient_scale = scale * (min(1.0, limit / (gradient_norm + 1e-6)) if limit > 0 else 1.0)
        self._megatron.step_with_ready_grads()
        self._schedule.step(1)
        return True

    def owned_ranges(self) -> Iterator[OwnedRange]:
        for part in self._parts:
            parameters = (
                p for groups in (part.model_fp32_groups, part.model_float16_groups) for g in groups for p in g
            )
            shards = (s for groups in (part.shard_fp32_groups, part.shard_float16_groups) for g in groups for s in g)
            for parameter, shard in zip(parameters, shards, strict=True):
                start = shard.storage_offset() - parameter.storage_offset()
                yield OwnedRange(parameter, start, shard, part.optimizer.state_of(shard))

    def frozen_ranges(self) -> Iterator[OwnedRange]:
        """Nobody updates a frozen parameter, so the ranks that hold it each answer for an even run of it."""
        for parameter in self._model.parameters():
            if not parameter.requires_grad:
                group = self._model.dp_cp_group if getattr(parameter, "allreduce", True) else self._model.expt_dp_group
                start, stop = (parameter.numel() * (group.rank() + end) // group.size() for end in (0, 1))
                yield OwnedRange(parameter, start, parameter.detach().view(-1)[start:stop], {})

    def move_state(self, device: torch.device) -> None:
        for part in self._parts:
            part.optimizer.move_state(device)
