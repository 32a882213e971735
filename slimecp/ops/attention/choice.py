"""Picks the attention kernel for a device, dtype and head shape."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from slimecp.ops.attention.flash_attn_kernels import FlashAttention2, FlashAttention3, FlashAttention4
from slimecp.ops.attention.torch_kernels import CpuFlash, CudaEfficient, CudaFlash, TracedFlash
from slimecp.ops.attention.window import Kernel, Window
from slimecp.ops.backend import is_traced, relative_error

logger = logging.getLogger(__name__)


def choose_kernel(q: Tensor, k: Tensor) -> Kernel:
    if is_traced(q):
        return TracedFlash()
    if not q.is_cuda:
        return CpuFlash()
    return _gpu_kernel(q.device, q.dtype, q.shape[1], k.shape[1], q.shape[2])


@cache
def _gpu_kernel(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> Kernel:
    major = torch.cuda.get_device_capability(device)[0]
    return first_working(candidates(major, dtype, dim), device, dtype, heads, kv_heads, dim)


def candidates(major: int, dtype: torch.dtype, dim: int) -> list[Callable[[], Kernel]]:
    """The flash kernels whose backward takes this card and head size, the fastest first."""
    if major < 8 or dtype.itemsize != 2 or dim % 8 or dim > 256:
        return []
    newest: list[Callable[[], Kernel]] = []
    if major == 9:
        newest = [FlashAttention3, FlashAttention4]
    elif major in (10, 11) and (dim <= 128 or dim == 256):
        newest = [FlashAttention4]
    return [*newest, FlashAttention2, CudaFlash]


def first_working(
    kernels: list[Callable[[], Kernel]], device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> Kernel:
    """flash-attn's releases differ in what they support, so each is tried once on a small problem."""
    windows = [Window.build(0, 0, (70, 90), (200, 90), device, causal) for causal in (True, False)]
    windows[1] = replace(windows[1], scale=0.5 * dim**-0.5)
    generator = torch.Generator().manual_seed(0)
    shapes = (160, heads, dim), (160, heads, dim), (290, kv_heads, dim), (290, kv_heads, dim)
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def results(kernel: Kernel, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        found: list[Tensor] = []
        for window in windows:
            out, log_sum = kernel.forward(q, k, v, window)
            if log_sum.shape != (heads, len(q)):
                raise ValueError(f"its log-sum-exp has the shape {list(log_sum.shape)}")
            found += [out, log_sum, *kernel.backward(d_out, q, k, v, out, log_sum, window)]
        return found

    expected = results(CpuFlash(), *(x.float() for x in tensors))
    for make in kernels:
        try:
            kernel = make()
            found = results(kernel, *(x.to(device) for x in tensors))
        except ModuleNotFoundError:
            continue
        except Exception as error:
            logger.warning("%s does not run here and is passed over: %r", make.__name__, error)
            continue
        if all(relative_error(*pair) < 0.03 for pair in zip(found, expected, strict=True)):
            logger.info("Attention uses %s", make.__name__)
            return kernel
        logger.warning("%s gives wrong results here and is passed over", make.__name__)
    return CudaEfficient()
