"""Triton's interpreter for one launch, whether or not TRITON_INTERPRET was set when Triton was imported."""

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from slimecp.system.scoped import attribute

_lock = threading.Lock()  # the interpreter swaps out parts of triton.language while it runs


def interpret(kernel: Any, grid: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> None:
    with _lock, _interpreting():
        _interpreted(kernel.fn)[grid](*args, **constants)


class _Bfloat16Builder(interpreter.InterpreterBuilder):
    """Computes with bfloat16 as a card does. Triton's own truncates to it, and computes on its bits as integers."""

    def get_bf16(self, value: float) -> TensorHandle:
        return _rounded(self.get_fp32(value))

    def cast_impl(self, source: TensorHandle, dtype: Any) -> TensorHandle:
        if dtype.scalar.is_bf16():
            return _rounded(_widened(source))
        return super().cast_impl(_widened(source), dtype)

    def create_fp_to_fp(self, source: TensorHandle, dtype: Any, rounding: Any) -> TensorHandle:
        if not dtype.scalar.is_fp8e4nv():
            return super().create_fp_to_fp(source, dtype, rounding)
        # Triton's own loses the carry when it rounds up to a power of two.
        codes = torch.from_numpy(np.clip(_widened(source).data, -448, 448)).to(torch.float8_e4m3fn)
        return TensorHandle(codes.view(torch.uint8).numpy(), dtype.scalar)

    def create_dot(self, a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
        return super().create_dot(_widened(a), _widened(b), *rest)

    def unary_op(self, x: TensorHandle, op: Any) -> TensorHandle:
        result = super().unary_op(_widened(x), op)
        return _rounded(result) if _is_bfloat16(x) else result

    def binary_op(self, a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
        result = super().binary_op(_widened(a), _widened(b), op)
        return _rounded(result) if _is_bfloat16(a) and result.data.dtype != np.bool_ else result


def _is_bfloat16(x: TensorHandle) -> bool:
    return x.data.dtype == np.uint16 and x.dtype.is_bf16()


def _widened(x: TensorHandle) -> TensorHandle:
    """A bfloat16 is the upper half of a float32. Other types pass."""
    if not _is_bfloat16(x):
        return x
    return TensorHandle(np.left_shift(x.data, 16, dtype=np.uint32).view(np.float32), tl.float32)


def _rounded(x: TensorHandle) -> TensorHandle:
    """To the nearest bfloat16, and from halfway to the even one."""
    values = x.data.astype(np.float32)
    upper, lower = np.divmod(values.view(np.uint32), 1 << 16)
    upper += lower + upper % 2 > 1 << 15
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, upper).astype(np.uint16), tl.bfloat16)


@contextmanager
def _interpreting() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)  # slow, and silent outside debug mode
    with (
        attribute(JITFunction, "__call__", _call_helper),
        attribute(interpreter.InterpretedFunction, "__call__", _call_helper),  # its own redoes the set-up per call
        attribute(builder, "options", options),
        attribute(builder, "__class__", _Bfloat16Builder),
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
