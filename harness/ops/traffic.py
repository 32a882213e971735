"""Counts the launches, memory traffic and matrix products of Triton kernels as the interpreter runs them."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


@dataclass
class Traffic:
    name: str
    bytes: int = 0  # loaded and stored, whether or not a cache would have served them
    flops: int = 0


@contextmanager
def counting():
    """Yields a list with one entry per launch."""
    launches = []

    def before(owner, name, note):
        original = getattr(owner, name)

        def wrapper(self, *args, **kwargs):
            note(self, *args)
            return original(self, *args, **kwargs)

        return patch.object(owner, name, wrapper)

    def moved(pointers, mask):
        launches[-1].bytes += np.count_nonzero(mask.data) * pointers.get_element_ty().primitive_bitwidth // 8

    def multiplied(builder, a, b, *_):
        launches[-1].flops += 2 * a.data.size * b.data.shape[-1]

    with (
        before(GridExecutor, "__call__", lambda executor, *_: launches.append(Traffic(executor.fn.__name__))),
        before(InterpreterBuilder, "create_masked_load", lambda _, pointers, mask, *rest: moved(pointers, mask)),
        before(
            InterpreterBuilder, "create_masked_store", lambda _, pointers, value, mask, *rest: moved(pointers, mask)
        ),
        before(InterpreterBuilder, "create_dot", multiplied),
    ):
        yield launches
