"""Which implementation of an op runs."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

BACKENDS = ("auto", "triton", "torch", "fla")


@cache
def _is_gpu(device: torch.device | str) -> bool:
    return torch.device(device).type == "cuda"


def resolve_backend(backend: str, device: torch.device | str) -> str:
    """Return "triton", "torch" or "fla". `auto` is Triton on a GPU and torch elsewhere."""
    on_gpu = _is_gpu(device)
    if backend not in BACKENDS:
        raise ValueError(f"unknown back end {backend!r}; choose one of {', '.join(BACKENDS)}")
    if backend == "auto":
        return "triton" if on_gpu else "torch"
    if backend == "fla" and not on_gpu:
        raise RuntimeError("the fla back end needs a GPU; on a CPU use torch or triton")
    if backend == "fla" and find_spec("fla") is None:
        raise RuntimeError("the fla back end needs the fla-core package, which is not installed")
    return backend


def is_traced(tensor: Tensor) -> bool:
    """Whether the tensor has a shape but no data, as in a memory trace."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. NaN if either holds one."""
    return float((found.to(expected.device, torch.float32) - expected).norm() / expected.float().norm())
