"""What this machine's GPUs are, found without importing torch or starting CUDA."""

import functools

import pynvml

from slimecp.config.device import ask_driver


def card_bytes() -> int | None:
    """Of the first GPU. None if there is none, or if the driver does not say."""
    return ask_driver(lambda: pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total)


@functools.cache
def card_name() -> str | None:
    return ask_driver(lambda: pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
