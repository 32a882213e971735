"""Triton's interpreter for one launch, whether or not TRITON_INTERPRET was set when Triton was imported."""

import dataclasses
import threading
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_lock = threading.Lock()  # the interpreter swaps out parts of triton.language while it runs


def interpret(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    # The interpreter's bfloat16 products are wrong, so it works on fp32 copies.
    widened = [x.float() if _is_bfloat16(x) and x.is_contiguous() else _widen_view(x) for x in args]
    builder = interpreter.interpreter_builder
    # Its overflow checks never fire outside debug mode, yet take half of the time.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with _lock, patch.object(JITFunction, "__call__", _call), patch.object(builder, "options", options):
        scope = interpreter._patch_lang(tl.standard.sum.fn)  # Triton's own helpers reach builtins through tl.core
        try:
            _interpreted(kernel.fn)[grid](*widened, **constants)
        finally:
            scope.restore()
    for original, wide in zip(args, widened, strict=True):
        if wide is not original and original.is_contiguous():  # every output is contiguous
            original.data.copy_(wide)


def _is_bfloat16(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bfloat16


def _widen_view(x: Any) -> Any:
    if not _is_bfloat16(x):
        return x
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((extent,), (1,)).float()


@cache
def _interpreted(fn: Any) -> Any:
    return interpreter.InterpretedFunction(fn)


def _call(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*args, **kwargs)
