"""When garbage is collected and cached device memory is given back.

Doing either at every step costs a full collection and new allocations for every buffer, so it happens on a schedule.
"""

import gc

import torch


def release_cache() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def release_cache_if_due(steps_done: int, interval: int) -> None:
    if interval and steps_done % interval == 0:
        release_cache()
