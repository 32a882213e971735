"""The FLOPs per second that a rank's utilisation is measured against."""

import functools
import time

import torch

from slimecp.planner.hardware import GPUS, recognized


@functools.cache
def peak_flops(device: str, dtype: str, gpu_type: str | None) -> float:
    """A listed card's rated speed in bf16. Otherwise the best of a few large matrix products, timed here."""
    if device == "cuda" and dtype == "bfloat16":
        gpu = GPUS[gpu_type] if gpu_type else recognized(torch.cuda.get_device_name())
        if gpu:
            return gpu.flops
    size = 4096 if device == "cuda" else 384
    factor = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(getattr(torch, dtype))

    def seconds() -> float:
        start = time.perf_counter()
        (factor @ factor)[0, 0].item()
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds() for _ in range(8))
