"""Fills a rank's parameters straight from Hugging Face safetensors, reading only its share."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from slimecp.weights.hf_folder import locate_tensors
from slimecp.weights.shards import Shard
from slimecp.weights.table import Entry, matrix_shape, table_tensors

TORCH_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def load_hf_weights(folder: Path, table: Sequence[Entry], shards: Sequence[Shard]) -> None:
    located = locate_tensors(folder, table_tensors(table))
    for shard in shards:
        matrix = shard.matrix.zero_()  # padding rows have no source
        for block in shard.blocks():
            stored = located[block.tensor.name]
            # Copy-on-write, because torch refuses read-only arrays. Only the pages that the block touches are read.
            mapped = np.memmap(stored.path, np.uint8, mode="c", offset=stored.offset, shape=stored.size)
            source = torch.frombuffer(mapped, dtype=TORCH_DTYPES[stored.dtype]).view(matrix_shape(stored.shape))
            matrix[block.in_parameter] = source[block.in_tensor]
