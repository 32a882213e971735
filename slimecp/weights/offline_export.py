"""Turns a checkpoint, ours or slime's, into a Hugging Face folder, in one process and one tensor at a time."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from slimecp.blocks.table import Entry, matrix_shape, table_tensors
from slimecp.config import Architecture
from slimecp.errors import JobError
from slimecp.weights.check import locate_tiles
from slimecp.weights.checkpoint_folder import read_manifest
from slimecp.weights.dcp_load import read_tiles
from slimecp.weights.fp8 import Fp8Format
from slimecp.weights.hf_export import export_hf
from slimecp.weights.hf_folder import locate_tensors
from slimecp.weights.hf_load import TORCH_DTYPES
from slimecp.weights.slime_folder import untrained_keys
from slimecp.weights.start import Format, WeightSource

logger = logging.getLogger(__name__)


def export_checkpoint(
    source: WeightSource,
    shape: Architecture,
    table: Sequence[Entry],
    origin: Path,
    folder: Path,
    float32: bool,
    fp8: Fp8Format | None = None,
) -> None:
    """`origin` is the Hugging Face model that training started from; see `export_hf`."""
    original = locate_tensors(origin, shape, table_tensors(table))
    tiles = locate_tiles(source, shape, table, masters=float32)
    rollouts = read_manifest(source.folder).rollouts_trained if source.format is Format.OURS else None
    if source.format is Format.SLIME and (left_out := untrained_keys(source.folder, shape)):
        logger.warning("Draft-head and vision tensors, such as %s, are taken from %s instead", left_out[0], origin)

    def read(name: str) -> torch.Tensor:
        stored = original[name]
        exact = float32 or stored.scale or (fp8 and fp8.quantises(name))
        matrix = torch.empty(matrix_shape(stored.shape), dtype=TORCH_DTYPES["F32" if exact else stored.dtype])
        read_tiles(tiles[name], matrix)
        return matrix

    tensors = ((name, read(name)) for name in tiles)
    try:
        export_hf(tensors, origin, folder, shape, float32=float32, rollouts=rollouts, fp8=fp8)
    except OSError as error:
        raise JobError(f"cannot export the model to {folder}: {error}") from None
