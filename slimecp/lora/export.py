"""Turns a checkpoint of adapters into a merged Hugging Face folder with a PEFT adapter, one tensor at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from slimecp.blocks import Architecture
from slimecp.blocks.lora import Adapter, Lora, adapter_table, plan_adapters
from slimecp.blocks.model_table import weight_table
from slimecp.blocks.table import Entry, Split, matrix_shape, table_tensors
from slimecp.errors import JobError, UsageError
from slimecp.lora.factors import base_fingerprint
from slimecp.lora.peft_folder import write_peft
from slimecp.lora.start import check_base
from slimecp.weights.check import locate_tiles
from slimecp.weights.dcp_load import read_tiles
from slimecp.weights.hf_export import export_hf
from slimecp.weights.hf_folder import locate_tensors
from slimecp.weights.hf_load import mapped_matrix
from slimecp.weights.start import Format, WeightSource, find_source


def export_adapters(
    source: WeightSource, record: Mapping[str, Any], shape: Architecture, origin: Path, folder: Path, float32: bool
) -> None:
    """The base is the one that the job used if that is still there, and else `origin`."""
    lora, recorded = Lora(**record["settings"]), Path(record["base"])
    base = (find_source(recorded) if recorded.is_dir() else None) or WeightSource(Format.HUGGING_FACE, origin)
    if folder.resolve() == base.folder.resolve():
        raise UsageError(f"cannot export into {folder}: it is the adapters' base model")
    fingerprint = base_fingerprint(base, shape)
    check_base(source.folder, record["base_fingerprint"], base, fingerprint, record["base"])
    adapters, table = plan_adapters(shape, lora), weight_table(shape)
    locate_tensors(origin, table_tensors(table))
    read_base, read_factor = _reader(base, shape, table), _reader(source, shape, adapter_table(adapters))
    factors = {name: read_factor(name) for name in table_tensors(adapter_table(adapters))}
    updates = dict(_updates(adapters, factors))

    def read(name: str) -> Tensor:
        return read_base(name).addmm_(*updates[name], alpha=lora.scale) if name in updates else read_base(name)

    try:
        tensors = ((name, read(name)) for name in table_tensors(table))
        export_hf(tensors, origin, folder, tied=shape.tied_embeddings, float32=float32)
        write_peft(folder, factors, shape, lora, origin, fingerprint)
    except OSError as error:
        raise JobError(f"cannot export the model to {folder}: {error}") from None


def _reader(source: WeightSource, shape: Architecture, table: Sequence[Entry]) -> Callable[[str], Tensor]:
    """Of a tensor by its name, as a new float32 matrix."""
    wanted = table_tensors(table)
    if source.format is Format.HUGGING_FACE:
        located = locate_tensors(source.folder, wanted)
        return lambda name: mapped_matrix(located[name]).to(torch.float32, copy=True)
    tiles = locate_tiles(source, shape, table)

    def read(name: str) -> Tensor:
        read_tiles(tiles[name], matrix := torch.empty(matrix_shape(wanted[name].shape)))
        return matrix

    return read


def _updates(adapters: Sequence[Adapter], factors: Mapping[str, Tensor]) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """Each adapted tensor's name, with its B and its A."""
    for adapter in adapters:
        a_tensors, b_tensors = adapter.a.tensors, adapter.b.tensors
        if adapter.base.split is Split.EXPERTS:
            a, b = factors[a_tensors[0].name].view(a_tensors[0].shape), factors[b_tensors[0].name]
            for block in adapter.base.blocks(0, 1):
                yield block.tensor.name, (b[block.in_parameter], a[block.local_row // b_tensors[0].shape[1]])
        else:
            for module, a_tensor, b_tensor in adapter.pairs:
                yield f"{module}.weight", (factors[b_tensor.name], factors[a_tensor.name])
