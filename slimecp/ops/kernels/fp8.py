# mypy: disable-error-code="no-untyped-def"
"""Quantises a matrix to FP8, a block to a program. Sizes are not compiled in, so one binary serves a whole model."""

import triton
import triton.language as tl
from torch import Tensor

from slimecp.ops.kernels.launch import launch

_BLOCK = 128


@triton.jit(do_not_specialize=["height"])
def quantise_kernel(matrix, codes, scales, height, width, LEAST: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    places, inside = rows * width + columns, (rows < height) & (columns < width)
    values = tl.load(matrix + places, inside, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.max(tl.abs(values), 1), 0), LEAST)
    scale = tl.math.div_rn(largest, 448.0)  # `/` is approximate
    if KIND == "bfloat16":
        scale = scale.to(tl.bfloat16).to(tl.float32)
    elif KIND == "power_of_two":
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(codes + places, tl.math.div_rn(values, scale).to(tl.float8e4nv), inside)  # the cast saturates
    tl.store(scales + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), scale)


def quantise_blocks(matrix: Tensor, codes: Tensor, scales: Tensor, least: float, kind: str) -> None:
    """All three are contiguous."""
    constants = {"LEAST": least, "KIND": kind, "BLOCK": _BLOCK, "num_warps": 16}
    launch(quantise_kernel, tuple(scales.shape), matrix, codes, scales, *matrix.shape, **constants)
