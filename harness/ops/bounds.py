"""Makes the interpreter refuse an access outside a kernel's tensors, which it would else carry out in silence."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from slimecp.ops.kernels import interpreter


@contextmanager
def checking_bounds():
    """All that one load or store touches must lie between the first and the last element of one argument."""
    extents, interpret = [], interpreter.interpret

    def note_and_interpret(kernel, grid, args, constants):
        extents[:] = [_extent(x) for x in args if torch.is_tensor(x) and x.numel()]
        interpret(kernel, grid, args, constants)

    def checked(name, mask_position):
        access = getattr(InterpreterBuilder, name)

        def check_and_access(builder, *args, **kwargs):
            addresses = args[0].data[np.broadcast_to(args[mask_position].data, args[0].data.shape).astype(bool)]
            if addresses.size:
                lowest, highest = addresses.min(), addresses.max()
                if not any(first <= lowest and highest <= last for first, last in extents):
                    raise IndexError("an access lies outside the kernel's tensors")
            return access(builder, *args, **kwargs)

        return patch.object(InterpreterBuilder, name, check_and_access)

    with (
        patch.object(interpreter, "interpret", note_and_interpret),
        checked("create_masked_load", 1),
        checked("create_masked_store", 2),
    ):
        yield


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + last * x.element_size()
