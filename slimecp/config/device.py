"""Finds out which NVIDIA GPUs this machine has, without importing torch or starting CUDA."""

import os
from collections.abc import Callable
from typing import Literal

import pynvml


def detect_device() -> Literal["cuda", "cpu"]:
    # Ray hides the GPUs from a submitted driver that reserved none, although the job's workers will get them.
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "cuda" if (submitted or not hidden) and ask_driver(pynvml.nvmlDeviceGetCount) else "cpu"


def ask_driver[Answer](question: Callable[[], Answer]) -> Answer | None:
    """Runs calls to NVML, which ignores CUDA_VISIBLE_DEVICES. None if there is no driver, or if it does not say."""
    try:
        pynvml.nvmlInit()
        try:
            return question()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
