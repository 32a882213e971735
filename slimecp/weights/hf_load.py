"""Fills a rank's parameters straight from Hugging Face safetensors, reading only its share."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from slimecp.blocks import Architecture
from slimecp.blocks.table import Entry, matrix_shape, table_tensors
from slimecp.weights.hf_folder import StoredTensor, locate_tensors
from slimecp.weights.shards import Shard

TORCH_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def load_hf_weights(folder: Path, shape: Architecture, table: Sequence[Entry], shards: Sequence[Shard]) -> None:
    located = locate_tensors(folder, shape, table_tensors(table))
    for shard in shards:
        matrix = shard.matrix.zero_()  # padding rows have no source
        for block in shard.blocks():
            matrix[block.in_parameter] = mapped_matrix(located[block.tensor.name])[block.in_tensor]


def mapped_matrix(stored: StoredTensor) -> torch.Tensor:
    """Only the pages that are touched are read."""
    # Copy-on-write, because torch refuses read-only arrays.
    mapped = np.memmap(stored.path, np.uint8, mode="c", offset=stored.offset, shape=stored.size)
    return torch.frombuffer(mapped, dtype=TORCH_DTYPES[stored.dtype]).view(matrix_shape(stored.shape))
