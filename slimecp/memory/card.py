"""How much memory this machine's GPUs have, found without importing torch or starting CUDA."""

import ctypes


class _Memory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


def card_bytes() -> int | None:
    """Of the first GPU. None if there is none, or if the driver does not say."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2() != 0:
        return None
    card, memory = ctypes.c_void_p(), _Memory()
    if nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card)) == 0:
        nvml.nvmlDeviceGetMemoryInfo(card, ctypes.byref(memory))
    nvml.nvmlShutdown()
    return memory.total or None
