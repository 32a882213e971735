"""Finds out whether this machine has an NVIDIA GPU, without importing torch or starting CUDA."""

import ctypes
import os
from typing import Literal


def detect_device() -> Literal["cuda", "cpu"]:
    # Ray hides the GPUs from a submitted driver that reserved none, although the job's workers will get them.
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "cuda" if (submitted or not hidden) and _gpu_count() else "cpu"


def _gpu_count() -> int:
    """Asks the driver's management library, which ignores CUDA_VISIBLE_DEVICES."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    if nvml.nvmlInit_v2() != 0:
        return 0
    count = ctypes.c_uint(0)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return count.value
