"""Latent attention, with heads split over TP and tokens over CP. Between the ranks of either, latents travel."""

import math
from functools import partial

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import (
    MegatronConfig,
    Pack,
    RMSNorm,
    column_linear,
    marked,
    new_parameter,
    row_linear,
    run_core,
    whole_linear,
)
from slimecp.models.rotary import Rotary
from slimecp.ops import KernelCheck, SequenceLayout, norm_and_rotate, rms_norm
from slimecp.ops.attention.choice import choose_kernel
from slimecp.ops.attention.latent import latent_attention


class LatentAttention(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.LatentAttention) -> None:
        super().__init__()
        self.config, self.tp_group, self.spec = config, groups.tp, spec
        if spec.query_rank:
            self.q_a_proj = whole_linear(config, spec.query_rank, "latents")
            self.q_a_layernorm = RMSNorm(config, spec.query_rank, config.layernorm_epsilon)
            self.q_b_proj = column_linear(config, groups, spec.projected_size, inputs=spec.query_rank)
        else:
            self.q_proj = column_linear(config, groups, spec.projected_size)
        self.kv_a_proj_with_mqa = whole_linear(config, spec.latent_size, "latents")
        self.kv_a_layernorm = RMSNorm(config, spec.latent_rank, config.layernorm_epsilon)
        self.kv_b_proj = DeferredLinear(spec.latent_rank, spec.expanded_size // groups.tp.size(), config.params_dtype)
        self.o_proj = row_linear(config, groups, spec.mixed_size)
        self.rotary = Rotary(config.architecture, spec.shared_dim, self.o_proj.weight.device) if spec.pairs else None
        self.scale = _score_scale(spec, config.architecture)

    @staticmethod
    def check_kernels(spec: blocks.LatentAttention, shape: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        q = check.normal(check.rows, spec.heads // tp, spec.key_dim)
        choose_kernel(q, q, spec.value_dim)  # which tries the candidates
        norm = partial(rms_norm, eps=1e-6, zero_centered=shape.zero_centered_norm)
        for size in filter(None, (spec.query_rank, spec.latent_rank)):
            check.compare("latent's norm", norm, x=check.normal(check.rows, size), weight=check.normal(size))
        if spec.pairs:
            cos, sin = Rotary(shape, spec.shared_dim, check.device).angles(SequenceLayout([check.rows]))
            for x in q, check.normal(check.rows, 1, spec.latent_size):
                check.compare("rotary embedding", partial(_rotated, spec, cos=cos, sin=sin), x=x)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        compressed, shared = self.kv_a_proj_with_mqa(hidden)[0].split([self.spec.latent_rank, self.spec.shared_dim], -1)
        compressed = self.kv_a_layernorm(compressed.contiguous())
        latent = self._of_all_tokens(torch.cat([compressed, shared], -1))
        weight, *update = self.kv_b_proj.factors(compressed)
        del compressed, shared
        # Unnamed, so that a pass without gradients frees the queries before it projects the result.
        mixed = run_core(self.config, partial(self._attend, pack=pack), self._queries(hidden), latent, weight, *update)
        return self.o_proj(mixed.unsqueeze(1))[0]

    def _queries(self, hidden: Tensor) -> Tensor:
        if self.spec.query_rank:
            projected = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)[0]))[0]
        else:
            projected = self.q_proj(hidden)[0]
        return projected.view(len(projected), -1, self.spec.key_dim)

    def _of_all_tokens(self, latent: Tensor) -> Tensor:
        """Every TP rank's heads read it, so backward sums its gradient over the ranks."""
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(latent, group=self.tp_group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(latent, group=self.tp_group)

    def _attend(self, q: Tensor, latent: Tensor, weight: Tensor, *update: Tensor, pack: Pack) -> Tensor:
        if self.rotary:
            cos, sin = self.rotary.angles(pack.layout)
            q, latent = (_rotated(self.spec, x, cos, sin, self.config.gdn_backend) for x in (q, latent))
        latent = latent.squeeze(1)
        if update:  # LoRA's narrow values lengthen the latent, and its second factor widens the expansion
            latent, weight = torch.cat([update[0], latent], 1), torch.cat([update[1], weight], 1)
        return latent_attention(q, latent, weight, pack.layout, self.scale).flatten(1)


class DeferredLinear(nn.Module):
    """A column-parallel projection whose product an op makes. It gives the factors of that product instead."""

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = marked(new_parameter(outputs, inputs, dtype=dtype), tensor_model_parallel=True)

    def factors(self, x: Tensor) -> tuple[Tensor, ...]:
        """The weight. Under LoRA, also the two whose product is the update: [all tokens, rank] and [outputs, rank]."""
        adapter = getattr(self, "adapter", None)
        return self.weight, *(() if adapter is None else adapter.narrowed(x))


def _rotated(spec: blocks.LatentAttention, x: Tensor, cos: Tensor, sin: Tensor, backend: str) -> Tensor:
    start = x.shape[2] - spec.shared_dim
    return norm_and_rotate(x, None, cos, sin, 0.0, backend=backend, start=start, neighbours=spec.pairs == "neighbours")


def _score_scale(spec: blocks.LatentAttention, shape: blocks.Architecture) -> float:
    """DeepSeek applies YaRN's factor to all of a key's columns, and so to the score."""
    rope = shape.rope
    stretch = max(rope["factor"], 1) if spec.pairs and rope["rope_type"] == "yarn" else 1
    return spec.key_dim**-0.5 * (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(stretch)) ** 2
