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

    That kernel wants one key head per query head, aligned rows, and a log-sum-exp padded to 32 queries.
    """

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        if q.is_cpu:
            return super()._attend(q, k, v, causal, scale)
        _, heads, queries, dim = q.shape
        out, log_sum, *_ = aten._scaled_dot_product_efficient_attention(
            *(self._widen(x, heads) for x in (q, k, v)), None, True, 0.0, causal, scale=scale
        )
        return out[..., :dim], log_sum[..., :queries]

    def _differentiate(self, tensors: list[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
        if tensors[0].is_cpu:
            return super()._differentiate(tensors, causal, scale)
        (_, heads, queries, dim), kv_heads = tensors[1].shape, tensors[2].shape[1]
        d_out, q, k, v, out = (self._widen(x, heads) for x in tensors[:5])
        log_sum = F.pad(tensors[5], (0, -queries % 32), value=torch.inf).contiguous()
        no_seed = torch.empty((), dtype=torch.int64)  # read only with dropout
        wanted = [True, True, True, False]
        d_q, *d_kv, _ = aten._scaled_dot_product_efficient_attention_backward(
            d_out, q, k, v, None, out, log_sum, no_seed, no_seed, 0.0, wanted, causal, scale=scale
        )
        return d_q[..., :dim], *(x[..., :dim].unflatten(1, (kv_heads, -1)).sum(2) for x in d_kv)

    @staticmethod
    def _widen(x: Tensor, heads: int) -> Tensor:
        x = _tokens_first(x).repeat_interleave(heads // x.shape[1], 1)
        return _heads_first(F.pad(x, (0, -x.shape[2] % 8)).contiguous())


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
