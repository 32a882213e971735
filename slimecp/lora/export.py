"""Turns a checkpoint of adapters into a merged Hugging Face folder with a PEFT adapter, one tensor at a time."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slimecp.blocks import Architecture
from slimecp.blocks.lora import Lora, adapter_table, plan_adapters
from slimecp.blocks.model_table import draft_table, policy_table, weight_table
from slimecp.blocks.table import Entry, matrix_shape, table_tensors
from slimecp.errors import JobError, UsageError
from slimecp.lora.factors import base_fingerprint, with_updates
from slimecp.lora.peft_folder import write_peft
from slimecp.lora.start import check_base
from slimecp.weights.check import locate_tiles
from slimecp.weights.checkpoint_folder import read_manifest
from slimecp.weights.dcp_load import read_tiles
from slimecp.weights.fp8 import Fp8Format
from slimecp.weights.hf_export import export_hf
from slimecp.weights.hf_folder import locate_tensors
from slimecp.weights.hf_load import mapped_matrix
from slimecp.weights.start import Format, WeightSource, find_source
from slimecp.weights.tower import by_source


def export_adapters(
    source: WeightSource,
    record: Mapping[str, Any],
    shape: Architecture,
    origin: Path,
    folder: Path,
    fp8: Fp8Format | None = None,
) -> None:
    """The base is the one that the job used if that is still there, and else `origin`."""
    lora, recorded = Lora(**record["settings"]), Path(record["base"])
    base = (find_source(recorded) if recorded.is_dir() else None) or WeightSource(Format.HUGGING_FACE, origin)
    if folder.resolve() == base.folder.resolve():
        raise UsageError(f"cannot export into {folder}: it is the adapters' base model")
    fingerprint = base_fingerprint(base, shape)
    check_base(source.folder, record["base_fingerprint"], base, fingerprint, record["base"])
    adapters, table = plan_adapters(shape, lora), policy_table(shape)
    locate_tensors(origin, shape, table_tensors(weight_table(shape)))
    read_factor = _reader(source, shape, adapter_table(adapters))
    parts = [(_reader(place, shape, entries), entries) for place, entries in by_source(base, shape, table, origin)]
    frozen = ((name, read(name)) for read, entries in parts for name in table_tensors(entries))
    factors = {name: read_factor(name) for name in table_tensors(adapter_table(adapters))}
    tensors = with_updates(frozen, adapters, factors, lora.scale)
    if draft := draft_table(shape):  # which is trained whole, and saved beside the adapters
        read_draft = _reader(source, shape, draft)
        tensors = chain(tensors, ((name, read_draft(name)) for name in table_tensors(draft)))
    rollouts = read_manifest(source.folder).rollouts_trained
    try:
        export_hf(tensors, origin, folder, shape, float32=fp8 is None, rollouts=rollouts, fp8=fp8)
        write_peft(folder, factors, shape, origin, record)
    except OSError as error:
        raise JobError(f"cannot export the model to {folder}: {error}") from None


def _reader(source: WeightSource, shape: Architecture, table: Sequence[Entry]) -> Callable[[str], Tensor]:
    """Of a tensor by its name, as a new float32 matrix."""
    wanted = table_tensors(table)
    if source.format is Format.HUGGING_FACE:
        located = locate_tensors(source.folder, shape, wanted)
        return lambda name: mapped_matrix(located[name]).to(torch.float32, copy=True)
    tiles = locate_tiles(source, shape, table)

    def read(name: str) -> Tensor:
        read_tiles(tiles[name], matrix := torch.empty(matrix_shape(wanted[name].shape)))
        return matrix

    return read
