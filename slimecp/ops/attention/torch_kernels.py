"""Attention through torch's own fused kernels. None of them holds a tokens x tokens matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.attention.window import Gradients, Window
from slimecp.ops.backend import accumulator_dtype

aten = torch.ops.aten


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


class CpuFlash:
    """The CPU kernel aligns its causal mask top-left, so keys from earlier blocks get a second, unmasked call."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        out, log_sum = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=accumulator_dtype(q))
        for queries, keys, causal in self._calls(window):
            part, part_sum = map(
                _tokens_first,
                aten._scaled_dot_product_flash_attention_for_cpu(
                    *map(_heads_first, (q[queries], k[keys], v[keys])), is_causal=causal
                ),
            )
            if not causal:
                share = torch.sigmoid(part_sum - log_sum[queries]).unsqueeze(-1)
                part = torch.lerp(out[queries].to(share.dtype), part.to(share.dtype), share)
                part_sum = torch.logaddexp(part_sum, log_sum[queries])
            out[queries], log_sum[queries] = part, part_sum
        return out, log_sum

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        d_q, d_k, d_v = q.new_zeros(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        for queries, keys, causal in self._calls(window):
            # Given the merged output and log-sum-exp, each call yields exactly its keys' share of the gradients.
            tensors = d_out[queries], q[queries], k[keys], v[keys], out[queries], log_sum[queries]
            grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(*map(_heads_first, tensors), 0.0, causal)
            part, d_k[keys], d_v[keys] = map(_tokens_first, grads)
            d_q[queries].add_(part)
        return d_q, d_k, d_v

    @staticmethod
    def _calls(window: Window) -> list[tuple[slice, slice, bool]]:
        calls = []
        for queries, keys in window.samples():
            diagonal = keys.stop - (queries.stop - queries.start)
            calls.append((queries, slice(diagonal, keys.stop), True))
            if diagonal > keys.start:
                calls.append((queries, slice(keys.start, diagonal), False))
        return calls


class CudaFlash:
    """The FlashAttention-2 inside torch, whose causal mask is aligned bottom-right. 16-bit only."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        return aten._flash_attention_forward(q, k, v, *window.varlen, 0.0, True, False)[:2]

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        no_seed = q.new_empty(2, dtype=torch.uint64)  # read only with dropout
        return aten._flash_attention_backward(
            d_out, q, k, v, out, log_sum, *window.varlen, 0.0, True, no_seed, q.new_empty(0)
        )


class CudaEfficient:
    """One memory-efficient call per sample, repeated in backward: for fp32 and whatever else flash refuses."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        return torch.cat([self._attend(q[i], k[j], v[j]) for i, j in window.samples()]), q.new_empty(0)

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        d_q, d_k, d_v = (x.new_empty(x.shape) for x in (q, k, v))
        for i, j in window.samples():
            leaves = [x.detach().requires_grad_() for x in (q[i], k[j], v[j])]
            with torch.enable_grad():
                d_q[i], d_k[j], d_v[j] = torch.autograd.grad(self._attend(*leaves), leaves, d_out[i])
        return d_q, d_k, d_v

    @staticmethod
    def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from torch.nn.attention.bias import causal_lower_right  # imports the compiler, which takes a second

        _, heads, dim = q.shape
        # This kernel wants one key head per query head and aligned rows, or torch would build the mask instead.
        q, k, v = (_heads_first(F.pad(x.repeat_interleave(heads // x.shape[1], 1), (0, -dim % 8))) for x in (q, k, v))
        mask = causal_lower_right(q.shape[2], k.shape[2])
        return _tokens_first(F.scaled_dot_product_attention(q, k, v, mask, scale=dim**-0.5))[..., :dim]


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
