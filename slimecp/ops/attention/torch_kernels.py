"""Attention through torch's own fused kernels. None of them holds a tokens x tokens matrix."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.attention.window import Gradients, Window, merge_into
from slimecp.ops.backend import accumulator_dtype

aten = torch.ops.aten


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


class CpuFlash:
    """The CPU kernel aligns its causal mask top-left, so keys before the queries get a second, unmasked call."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        out, log_sum = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=accumulator_dtype(q))
        for queries, keys, causal in self._calls(window):
            query, key, value = map(_heads_first, (q[queries], k[keys], v[keys]))
            part = map(_tokens_first, self._attend(query, key, value, causal, window.scale_for(q)))
            if causal == window.causal:
                out[queries], log_sum[queries] = part
            else:
                merge_into(out[queries], log_sum[queries], *part)
        return out, log_sum.T

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        d_q, d_k, d_v = q.new_zeros(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        for queries, keys, causal in self._calls(window):
            tensors = d_out[queries], q[queries], k[keys], v[keys], out[queries], log_sum.T[queries]
            gradients = self._differentiate([*map(_heads_first, tensors)], causal, window.scale_for(q))
            part, d_k[keys], d_v[keys] = map(_tokens_first, gradients)
            d_q[queries].add_(part)
        return d_q, d_k, d_v

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal, scale=scale)

    def _differentiate(self, tensors: list[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=scale)

    @staticmethod
    def _calls(window: Window) -> list[tuple[slice, slice, bool]]:
        calls = []
        for queries, keys in window.samples():
            diagonal = keys.stop - window.causal * (queries.stop - queries.start)
            if diagonal < keys.stop:
                calls.append((queries, slice(diagonal, keys.stop), True))
            if diagonal > keys.start:
                calls.append((queries, slice(keys.start, diagonal), False))
        return calls


class CudaFlash:
    """The FlashAttention-2 inside torch, whose causal mask is aligned bottom-right. 16-bit only."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        return aten._flash_attention_forward(q, k, v, *window.varlen, 0.0, window.causal, False, scale=window.scale)[:2]

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        no_seed = q.new_empty(2, dtype=torch.uint64)  # read only with dropout
        return aten._flash_attention_backward(
            d_out,
            q,
            k,
            v,
            out,
            log_sum,
            *window.varlen,
            0.0,
            window.causal,
            no_seed,
            q.new_empty(0),
            scale=window.scale,
        )


class CudaEfficient(CpuFlash):
    """The same calls to torch's memory-efficient kernel: for fp32 and whatever else flash refuses.

    That kernel wants one key head per query head, aligned rows, and a log-sum-exp padded to 32 queries. Repeating a
    whole context's keys for each query head would take more memory than the plan has, so those heads take turns.
    """

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        if q.is_cpu:
            return super()._attend(q, k, v, causal, scale)
        queries, dim = q.shape[2:]
        out, log_sum = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=accumulator_dtype(q))
        keys_and_values = [_aligned(x) for x in (k, v)]
        for heads in _turns(q, k):
            part, part_log_sum, *_ = aten._scaled_dot_product_efficient_attention(
                _aligned(q[:, heads]), *keys_and_values, None, True, 0.0, causal, scale=scale
            )
            out[:, heads], log_sum[:, heads] = part[..., :dim], part_log_sum[..., :queries]
        return out, log_sum

    def _differentiate(self, tensors: list[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
        if tensors[0].is_cpu:
            return super()._differentiate(tensors, causal, scale)
        d_out, q, k, v, out, log_sum = tensors
        queries, dim = q.shape[2:]
        totals = torch.empty_like(q), *(torch.zeros_like(x, dtype=accumulator_dtype(x)) for x in (k, v))
        keys_and_values = [_aligned(x) for x in (k, v)]
        no_seed = torch.empty((), dtype=torch.int64)  # read only with dropout
        for heads in _turns(q, k):
            d_part, query, part = (_aligned(x[:, heads]) for x in (d_out, q, out))
            padded = F.pad(log_sum[:, heads], (0, -queries % 32), value=torch.inf).contiguous()
            d_q, d_k, d_v, _ = aten._scaled_dot_product_efficient_attention_backward(
                *(d_part, query, *keys_and_values, None, part, padded, no_seed, no_seed),
                *(0.0, [True, True, True, False], causal),
                scale=scale,
            )
            totals[0][:, heads] = d_q[..., :dim]
            totals[1].add_(d_k[..., :dim])
            totals[2].add_(d_v[..., :dim])
            del d_q, d_k, d_v  # before the next turn's are made
        return totals


def _turns(q: Tensor, k: Tensor) -> list[slice]:
    """Each has one query head for every key head."""
    group = q.shape[1] // k.shape[1]
    return [slice(first, None, group) for first in range(group)]


def _aligned(x: Tensor) -> Tensor:
    x = _tokens_first(x)
    return _heads_first((F.pad(x, (0, padding)) if (padding := -x.shape[2] % 8) else x).contiguous())


class TracedFlash:
    """For tensors without data: allocates what FlashAttention-2 would, workspaces included."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        return q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32)

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        _workspaces = [q.new_empty(q.shape, dtype=torch.float32), torch.empty_like(log_sum)]
        if q.shape[1] != k.shape[1]:  # dK and dV per query head, before they are summed
            _workspaces.append(k.new_empty(2, len(k), *q.shape[1:]))
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
