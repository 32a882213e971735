"""Picks the attention kernel for a device, dtype and head shape."""

from torch import Tensor

from slimecp.ops.attention.torch_kernels import CpuFlash, CudaFlash, TracedFlash
from slimecp.ops.attention.window import Kernel
from slimecp.ops.backend import is_traced


def choose_kernel(q: Tensor, k: Tensor) -> Kernel:
    if is_traced(q):
        return TracedFlash()
    return CudaFlash() if q.is_cuda else CpuFlash()
