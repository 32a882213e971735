"""Triton's interpreter for one launch, whether or not TRITON_INTERPRET was set when Triton was imported."""

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_lock = threading.Lock()  # the interpreter swaps out parts of triton.language while it runs


def interpret(kernel: Any, grid: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    # The interpreter's bfloat16 products are wrong, so it works on fp32 copies.
    narrow = {id(x): x for x in args if isinstance(x, Tensor) and x.dtype == torch.bfloat16}
    wide = {key: _widen(x) for key, x in narrow.items()}
    with _lock, _interpreting():
        _interpreted(kernel.fn)[grid](*(wide.get(id(x), x) for x in args), **constants)
    for key, x in narrow.items():
        if x.is_contiguous():  # as every output is
            x.data.copy_(wide[key].view(x.shape))


def _widen(x: Tensor) -> Tensor:
    """The memory that x spans, gaps included, so that its strides still apply."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((extent,), (1,)).float()


@contextmanager
def _interpreting() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)  # slow, and silent outside debug mode
    with (
        patch.object(JITFunction, "__call__", _call_helper),
        patch.object(interpreter.InterpretedFunction, "__call__", _call_helper),  # its own redoes the set-up per call
        patch.object(builder, "options", options),
    ):
        scope = interpreter._patch_lang(tl.standard.sum.fn)  # Triton's own helpers reach builtins through tl.core
        try:
            yield
        finally:
            scope.restore()


@cache
def _interpreted(fn: Any) -> Any:
    return interpreter.InterpretedFunction(fn)


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*args, **kwargs)
