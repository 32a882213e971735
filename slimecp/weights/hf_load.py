"""Fills a rank's parameters straight from Hugging Face safetensors, reading only its share."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from slimecp.blocks import Architecture
from slimecp.blocks.fp8 import BLOCK, blocks_in
from slimecp.blocks.table import Entry, matrix_shape, table_tensors
from slimecp.ops.fp8 import CODES, dequantise
from slimecp.weights.hf_folder import StoredTensor, locate_tensors
from slimecp.weights.shards import Shard

TORCH_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": CODES,
    "I32": torch.int32,
}


def load_hf_weights(folder: Path, shape: Architecture, table: Sequence[Entry], shards: Sequence[Shard]) -> None:
    located = locate_tensors(folder, shape, table_tensors(table))
    for shard in shards:
        matrix = shard.matrix.zero_()  # padding rows have no source
        for block in shard.blocks():
            stored, target = located[block.tensor.name], matrix[block.in_parameter]
            target.copy_(_rectangle(stored, *block.in_tensor, target.device, target.dtype))


def mapped_matrix(stored: StoredTensor) -> torch.Tensor:
    """Only the pages that are touched are read. One in FP8 is read whole, and comes in float32."""
    height, width = matrix_shape(stored.shape)
    return _rectangle(stored, slice(0, height), slice(0, width), torch.device("cpu"), torch.float32)


def _rectangle(
    stored: StoredTensor, rows: slice, columns: slice, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    """`device` and `dtype` apply to one that must be dequantised."""
    if stored.scale is None:
        return _mapped(stored)[rows, columns]
    blocks = tuple(slice(each.start // BLOCK, blocks_in(each.stop)) for each in (rows, columns))
    codes = _mapped(stored)[tuple(slice(each.start * BLOCK, each.stop * BLOCK) for each in blocks)].to(device)
    values = dequantise(codes, _mapped(stored.scale)[blocks].to(device), torch.empty_like(codes, dtype=dtype))
    return values[rows.start % BLOCK :, columns.start % BLOCK :][
        : rows.stop - rows.start, : columns.stop - columns.start
    ]


def _mapped(stored: StoredTensor) -> torch.Tensor:
    # Copy-on-write, because torch refuses read-only arrays.
    mapped = np.memmap(stored.path, np.uint8, mode="c", offset=stored.offset, shape=stored.size)
    return torch.frombuffer(mapped, dtype=TORCH_DTYPES[stored.dtype]).view(matrix_shape(stored.shape))
