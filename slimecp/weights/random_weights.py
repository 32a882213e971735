"""Writes an untrained model as a Hugging Face folder. Memory holds one bounded piece of one tensor at a time."""

import math
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from slimecp.blocks import Architecture
from slimecp.blocks.initial import Constant, Initial, Normal, Uniform
from slimecp.blocks.table import Entry, HfTensor
from slimecp.errors import UsageError
from slimecp.weights.hf_export import create_files, declare_dtype, staged, write_index_and_companions, write_values
from slimecp.weights.hf_folder import StoredTensor, stored_size

DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_PIECE = 1 << 22  # elements
_FILE_BYTES = 5 * 10**9


def write_random_weights(
    model: Architecture, table: Sequence[Entry], origin: Path, folder: Path, dtype: str, seed: int, text_prefix: str
) -> dict[str, StoredTensor]:
    """`origin` gives config.json and whatever else is not weights. `text_prefix` replaces `model.` in names."""
    contents: dict[str, tuple[str, tuple[int, ...]]] = {}
    values: dict[str, Iterable[torch.Tensor]] = {}
    for entry in table:
        for tensor in entry.tensors:
            name = re.sub(r"^model\.", text_prefix, tensor.name)
            contents[name] = ("F32" if entry.float32 else DTYPES[dtype], tensor.shape)
            values[name] = _draw(tensor, _initial(model, entry, tensor), seed)
    for name, buffer in model.buffers.items():
        contents[name], values[name] = ("F32", (len(buffer),)), [torch.tensor(buffer)]
    with staged(folder) as staging:
        layout = _in_files(contents)
        needed, free = sum(stored.size for stored in layout.values()), shutil.disk_usage(staging).free
        if needed > free:
            raise UsageError(
                f"the model takes {needed / 2**30:,.1f} GiB, and {folder} has {free / 2**30:,.1f} GiB free"
            )
        written = create_files(layout, staging)
        for name, place in written.items():
            write_values(values[name], place)
        write_index_and_companions(origin, staging, written)
        declare_dtype(staging, dtype)
    return written


def _in_files(contents: dict[str, tuple[str, tuple[int, ...]]]) -> dict[str, StoredTensor]:
    sizes = {name: stored_size(*content) for name, content in contents.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=_FILE_BYTES
    )
    return {name: StoredTensor(Path(split.tensor_to_filename[name]), 0, sizes[name], *contents[name]) for name in sizes}


def _initial(model: Architecture, entry: Entry, tensor: HfTensor) -> Initial:
    if entry.layer is not None:
        for spec in model.stack[entry.layer].blocks:
            if entry.parameter.startswith(f"{spec.module}.") and (own := spec.initial(entry.parameter, tensor)):
                return own
    if len(tensor.shape) > 1:
        return Normal(model.initial_deviation)
    return Constant(0.0 if tensor.name.endswith(".bias") or model.zero_centered_norm else 1.0)


def _draw(tensor: HfTensor, initial: Initial, seed: int) -> Iterator[torch.Tensor]:
    """A tensor's values depend on the seed and its name alone."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {tensor.name}".encode()))
    count = math.prod(tensor.shape)
    for done in range(0, count, _PIECE):
        piece = torch.empty(min(_PIECE, count - done))
        match initial:
            case Constant(value):
                yield piece.fill_(value)
            case Normal(deviation):
                yield piece.normal_(0, deviation, generator=generator)
            case Uniform(low, high):
                yield piece.uniform_(low, high, generator=generator)
