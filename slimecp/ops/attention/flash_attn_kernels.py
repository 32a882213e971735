"""The three generations of the flash-attn package. Each raises ImportError when it is not installed.

Their public functions would save the gathered keys and values, so backward goes to the function beneath.
"""

from importlib import import_module

import torch
from torch import Tensor

from slimecp.ops.attention.window import Gradients, Window


def _empty_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


class FlashAttention2:
    def __init__(self) -> None:
        self.api = import_module("flash_attn.flash_attn_interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        options = {"softmax_scale": window.scale, "causal": window.causal, "return_attn_probs": True}
        return self.api.flash_attn_varlen_func(q, k, v, *window.varlen, **options)[:2]

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        d_q, d_k, d_v = _empty_like(q, k, v)
        self.api._flash_attn_varlen_backward(
            d_out, q, k, v, out, log_sum, d_q, d_k, d_v, *window.varlen,
            dropout_p=0.0, softmax_scale=window.scale_for(q), causal=window.causal, window_size_left=-1,
            window_size_right=-1, softcap=0.0, alibi_slopes=None,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )  # fmt: skip
        return d_q, d_k, d_v


class FlashAttention3:
    def __init__(self) -> None:
        self.api = import_module("flash_attn_interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        out, log_sum = self.api.flash_attn_varlen_func(
            q, k, v, *window.varlen, softmax_scale=window.scale, causal=window.causal, return_attn_probs=True
        )
        return out, log_sum

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        d_q, d_k, d_v = _empty_like(q, k, v)
        edges, longest, scale, causal = window.varlen[:2], window.varlen[2:], window.scale_for(q), window.causal
        options = {"deterministic": True} if torch.are_deterministic_algorithms_enabled() else {}
        # By position, because releases differ in the names.
        self.api._flash_attn_backward(
            d_out, q, k, v, out, log_sum, *edges, None, None, *longest, d_q, d_k, d_v, scale, causal, **options
        )
        return d_q, d_k, d_v


class FlashAttention4:
    _VARLEN = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")

    def __init__(self) -> None:
        self.api = import_module("flash_attn.cute.interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        varlen = dict(zip(self._VARLEN, window.varlen, strict=True))
        return self.api.flash_attn_varlen_func(
            q, k, v, **varlen, softmax_scale=window.scale, causal=window.causal, return_lse=True
        )

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        varlen = dict(zip(self._VARLEN, window.varlen, strict=True))
        options = {"causal": window.causal, "deterministic": torch.are_deterministic_algorithms_enabled()}
        return self.api._flash_attn_bwd(q, k, v, out, d_out, log_sum, window.scale_for(q), **options, **varlen)[:3]
