"""Launches a kernel's compiled form directly, once Triton has chosen it for arguments of the same kind.

Triton's own path works that choice out anew at every launch, which takes several times as long as the launch.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import triton
from torch import Tensor


@dataclass(frozen=True, slots=True)
class _Binary:
    compiled: Any
    constants: tuple[Any, ...]  # the values of the parameters after those given by position
    stream_of: Callable[[int], int]


class Binaries:
    """Those of one kernel. Parameters that are given by name must be compile-time constants."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._compiled_in = kernel, [parameter.is_constexpr for parameter in kernel.params]
        self._known: dict[Hashable, _Binary] = {}

    def launch(self, device: int, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        """`device` must be the current one."""
        # The key holds all that Triton may compile in: types, alignments, and an integer's width and being 1.
        key: list[Hashable] = [device, *constants, *constants.values()]
        values = []
        for arg, compiled_in in zip(args, self._compiled_in, strict=False):
            if isinstance(arg, Tensor):
                values.append(address := arg.data_ptr())
                key += arg.dtype, address % 16, arg.is_cuda
            else:
                values.append(arg)
                if compiled_in:
                    key.append(arg)
                elif type(arg) is int:
                    key += arg == 1, arg % 16 == 0, arg >> 31
                else:
                    key.append(type(arg).__name__)
        if binary := self._known.get(kind := tuple(key)):
            compiled, (x, y, z, *_) = binary.compiled, (*grid, 1, 1)
            compiled.run(
                x, y, z, binary.stream_of(device), compiled.function, compiled.packed_metadata, None, None, None,
                *values, *binary.constants,
            )  # fmt: skip
        else:
            self._known[kind] = self._through_triton(grid, args, constants)

    def _through_triton(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> _Binary:
        named = self._kernel.params[len(args) :]
        if variables := [each.name for each in named if not each.is_constexpr]:
            raise TypeError(f"{self._kernel.__name__} must be given {', '.join(variables)} by position")
        compiled = self._kernel[grid](*args, **constants)
        rest = tuple(constants.get(each.name, each.default) for each in named)
        return _Binary(compiled, rest, triton.runtime.driver.active.get_current_stream)
