"""Full attention, with heads split over TP and tokens over CP."""

from functools import partial

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp import blocks
from slimecp.models.common import MegatronConfig, Pack, RMSNorm, column_linear, row_linear, run_core
from slimecp.models.rotary import Rotary
from slimecp.models.spanning_norm import SpanningNorm
from slimecp.ops import KernelCheck, SequenceLayout, causal_attention, norm_and_rotate, sigmoid_gate
from slimecp.ops.attention.choice import choose_kernel


class Attention(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection, spec: blocks.Attention) -> None:
        super().__init__()
        self.config, self.tp_group, self.spec = config, groups.tp, spec
        self.local_sizes = _local_sizes(spec, groups.tp.size())
        self.qkv_proj = column_linear(config, groups, spec.projected_size, bias=spec.qkv_bias)
        self.o_proj = row_linear(config, groups, spec.mixed_size)
        head_norm = partial(RMSNorm, config, spec.head_dim, config.layernorm_epsilon, per_head=True)
        self.q_norm, self.k_norm = (
            SpanningNorm(config, groups.tp, size) if spec.spanning_norms else head_norm() if spec.qk_norm else None
            for size in spec.qkv_sizes[:2]
        )
        self.rotary = Rotary(config.architecture, spec.head_dim, self.qkv_proj.weight.device)

    @staticmethod
    def check_kernels(spec: blocks.Attention, shape: blocks.Architecture, tp: int, check: KernelCheck) -> None:
        sizes = _local_sizes(spec, tp)
        queries, kv = check.normal(check.rows, sum(sizes)).split(sizes, -1)
        if spec.spanning_norms:
            queries, kv = queries.contiguous(), kv.contiguous()
        q, k, _, gate = _heads(spec, queries, check.normal(check.rows, 2 * spec.head_dim) if tp > spec.kv_heads else kv)
        choose_kernel(q, k)  # which tries the candidates
        cos, sin = Rotary(shape, spec.head_dim, check.device).angles(SequenceLayout([check.rows]))
        rotate = partial(norm_and_rotate, cos=cos, sin=sin, eps=1e-6, neighbours=spec.pairs == "neighbours")
        for x in (q, k) if spec.pairs else ():
            if spec.qk_norm:
                normed = partial(rotate, zero_centered=shape.zero_centered_norm)
                check.compare("norm and rotary embedding", normed, x=x, weight=check.normal(spec.head_dim))
            else:
                check.compare("rotary embedding", partial(rotate, weight=None), x=x)
        if gate is not None:
            check.compare("attention gate", sigmoid_gate, x=check.normal(*q.shape), gate=gate)

    def forward(self, hidden: Tensor, pack: Pack) -> Tensor:
        """hidden is [T, 1, H], or its share of T under sequence parallelism."""
        projected = self.qkv_proj(hidden)[0].squeeze(1)
        return self.o_proj(run_core(self.config, partial(self._attend, pack=pack), projected).unsqueeze(1))[0]

    def _attend(self, projected: Tensor, pack: Pack) -> Tensor:
        queries, kv = projected.split(self.local_sizes, -1)
        if self.spec.spanning_norms:
            queries, kv = self._normed_across_heads(queries, kv)
        q, k, v, gate = _heads(self.spec, queries, self._own_kv_heads(kv))
        if self.spec.pairs:
            angles = self.rotary.angles(pack.layout)
            q, k = self._rotated(q, self.q_norm, *angles), self._rotated(k, self.k_norm, *angles)
        output = causal_attention(q, k, v, pack.layout)
        if gate is not None:
            output = sigmoid_gate(output, gate, self.config.gdn_backend)
        return output.flatten(1)

    def _normed_across_heads(self, queries: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        assert self.q_norm and self.k_norm
        k, v = kv.chunk(2, -1)
        return self.q_norm(queries), torch.cat([self.k_norm(k), v], -1)

    def _rotated(self, x: Tensor, norm: nn.Module | None, cos: Tensor, sin: Tensor) -> Tensor:
        neighbours = self.spec.pairs == "neighbours"
        if isinstance(norm, RMSNorm):
            return norm_and_rotate(x, norm.weight, cos, sin, *norm.options, neighbours=neighbours)
        return norm_and_rotate(x, None, cos, sin, 0.0, backend=self.config.gdn_backend, neighbours=neighbours)

    def _own_kv_heads(self, kv: Tensor) -> Tensor:
        """With more ranks than KV heads, each rank projects a slice of a head and fetches the other slices.

        No weight is held twice, so no gradient needs a special sum and the norm counts each once.
        """
        ranks_per_head = self.tp_group.size() // self.spec.kv_heads
        if ranks_per_head <= 1:
            return kv
        # Gathers along the first axis, and sums the gradient over the ranks in backward.
        slices = tensor_parallel.gather_from_sequence_parallel_region(kv.contiguous(), group=self.tp_group)
        slices = slices.view(self.spec.kv_heads, ranks_per_head, len(kv), 2, -1)
        return slices[self.tp_group.rank() // ranks_per_head].permute(1, 2, 0, 3).flatten(1)


def _local_sizes(spec: blocks.Attention, tp: int) -> list[int]:
    query_size, key_size, value_size = spec.qkv_sizes
    return [query_size // tp, (key_size + value_size) // tp]


def _heads(spec: blocks.Attention, queries: Tensor, kv: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Views of q, k, v and the gate."""
    k, v = kv.unflatten(-1, (2, -1, spec.head_dim)).unbind(1)
    if not spec.gated:
        return queries.unflatten(-1, (-1, spec.head_dim)), k, v, None
    q, gate = queries.unflatten(-1, (-1, 2, spec.head_dim)).unbind(2)
    return q, k, v, gate
