"""Picks the attention kernel for a device, dtype and head shape."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from slimecp.ops.attention.flash_attn_kernels import FlashAttention2, FlashAttention3, FlashAttention4
from slimecp.ops.attention.padded import Padded
from slimecp.ops.attention.torch_kernels import CpuFlash, CudaEfficient, CudaFlash, TracedFlash
from slimecp.ops.attention.window import Kernel, Window
from slimecp.ops.backend import is_traced, relative_error

logger = logging.getLogger(__name__)


def choose_kernel(q: Tensor, k: Tensor, value_dim: int | None = None) -> Kernel:
    """Values are as wide as keys, unless `value_dim` says otherwise."""
    dim, value_dim = q.shape[2], value_dim or q.shape[2]
    if q.is_cuda and not is_traced(q):
        return _gpu_kernel(q.device, q.dtype, q.shape[1], k.shape[1], dim, value_dim)
    kernel = TracedFlash() if is_traced(q) else CpuFlash()
    return kernel if dim == value_dim else Padded(kernel, max(dim, value_dim))


@cache
def _gpu_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, value_dim: int
) -> Kernel:
    major, problem = torch.cuda.get_device_capability(device)[0], (device, dtype, heads, kv_heads)
    if dim == value_dim:
        return first_working(candidates(major, dtype, dim), *problem, dim)
    kernel = first_working(uneven_candidates(major, dtype, dim, value_dim), *problem, dim, value_dim)
    size = max(dim, value_dim)
    return Padded(_gpu_kernel(*problem, size, size), size) if isinstance(kernel, CudaEfficient) else kernel


def uneven_candidates(major: int, dtype: torch.dtype, dim: int, value_dim: int) -> list[Callable[[], Kernel]]:
    """Those that take DeepSeek's widths as they are. Padded values cost a fifth more."""
    if (dim, value_dim) != (192, 128) or dtype.itemsize != 2:
        return []
    return [FlashAttention3, FlashAttention4] if major == 9 else [FlashAttention4] if major in (10, 11) else []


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
    kernels: list[Callable[[], Kernel]],
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    dim: int,
    value_dim: int | None = None,
) -> Kernel:
    """flash-attn's releases differ in what they support, so each is tried once on a small problem."""
    windows = [Window.build(0, 0, (70, 90), (200, 90), device, causal) for causal in (True, False)]
    windows[1] = replace(windows[1], scale=0.5 * dim**-0.5)
    generator = torch.Generator().manual_seed(0)
    value_dim = value_dim or dim
    shapes = (160, heads, value_dim), (160, heads, dim), (290, kv_heads, dim), (290, kv_heads, value_dim)
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def results(kernel: Kernel, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        found: list[Tensor] = []
        for window in windows:
            out, log_sum = kernel.forward(q, k, v, window)
            if log_sum.shape != (heads, len(q)):
                raise ValueError(f"its log-sum-exp has the shape {list(log_sum.shape)}")
            found += [out, log_sum, *kernel.backward(d_out, q, k, v, out, log_sum, window)]
        return found

    expected = results(Padded(CpuFlash(), max(dim, value_dim)), *(x.float() for x in tensors))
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
