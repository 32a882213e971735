"""Proves, from headers alone and without torch, that a source holds exactly the model's tensors."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from slimecp.config import Architecture
from slimecp.weights.checkpoint_folder import WEIGHTS
from slimecp.weights.dcp_folder import Tile, check_files, read_metadata
from slimecp.weights.hf_folder import locate_tensors, refuse_mismatches
from slimecp.weights.slime_folder import locate_slime_tensors
from slimecp.weights.start import Format, WeightSource
from slimecp.weights.table import Entry, HfTensor, matrix_shape, table_tensors


def check_source(source: WeightSource, shape: Architecture, table: Sequence[Entry]) -> None:
    """Raises UsageError, naming each tensor or file that is missing, unknown, misshapen or quantised."""
    if source.format is Format.HUGGING_FACE:
        locate_tensors(source.folder, table_tensors(table))
    else:
        locate_tiles(source, shape, table)


def locate_tiles(source: WeightSource, shape: Architecture, table: Sequence[Entry]) -> dict[str, list[Tile]]:
    """Where each Hugging Face tensor lies in a distributed checkpoint, ours or slime's."""
    wanted = table_tensors(table)
    if source.format is Format.SLIME:
        found = locate_slime_tensors(source.folder, shape, wanted)
    else:
        found = _locate_own_tensors(source.folder, wanted)
    check_files(source.folder, itertools.chain.from_iterable(found.values()))
    return found


def _locate_own_tensors(folder: Path, wanted: Mapping[str, HfTensor]) -> dict[str, list[Tile]]:
    tensors = read_metadata(folder).items()
    stored = {key.removeprefix(WEIGHTS): tensor for key, tensor in tensors if key.startswith(WEIGHTS)}
    problems = [
        f"{name} {problem}"
        for name, tensor in wanted.items()
        if (problem := stored[name].mismatch(matrix_shape(tensor.shape)) if name in stored else "is missing")
    ]
    refuse_mismatches(folder, problems, unknown=[name for name in stored if name not in wanted])
    return {name: list(tensor.tiles(tensor.shape[0])) for name, tensor in stored.items()}
