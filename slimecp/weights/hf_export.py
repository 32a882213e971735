"""Writes a Hugging Face folder shaped like the original one, from a stream of whole tensors.

Each tensor goes straight to its place in its file, so memory holds one tensor at a time, however large a file is.
"""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from slimecp.blocks import Architecture
from slimecp.config.architecture import read_architecture, read_config_json
from slimecp.config.rope_override import with_rope
from slimecp.errors import JobError, UsageError
from slimecp.weights.hf_folder import (
    INDEX_FILE,
    ROLLOUTS_KEY,
    TIED_COPIES,
    StoredTensor,
    is_trained,
    read_headers,
    stored_size,
    table_pieces,
)
from slimecp.weights.hf_load import TORCH_DTYPES

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")
_CONFIG_FILE = "config.json"
_COPY_BYTES = 64 << 20


def export_hf(
    tensors: Iterable[tuple[str, torch.Tensor]],
    origin: Path,
    folder: Path,
    shape: Architecture,
    *,
    float32: bool = False,
    rollouts: int | None = None,
) -> None:
    """Names, files and dtypes are those of `origin`, and what is not trained is copied from there.

    `float32` widens the trained tensors instead of rounding them to the dtype of `origin`. `shape` gives the rotary
    embedding, which the job may have overridden. `rollouts` is how many the weights have been trained on.
    """
    if folder.resolve() == origin.resolve():
        raise UsageError(f"cannot export into {folder}: it is the model that the export copies from")
    with staged(folder) as staging:
        written = _write_weights(tensors, read_headers(origin), staging, shape, float32)
        write_index_and_companions(origin, staging, written, rollouts)
        if float32:
            declare_dtype(staging, "float32")
        if (shape.rope, shape.max_positions) != ((stored := read_architecture(origin)).rope, stored.max_positions):
            (staging / _CONFIG_FILE).write_text(json.dumps(with_rope(read_config_json(staging), shape), indent=2))


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Where to write a model, so that an interrupted one neither passes for whole nor damages an earlier one."""
    staging = folder / ".partial"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        _publish(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_weights(
    tensors: Iterable[tuple[str, torch.Tensor]],
    original: dict[str, StoredTensor],
    folder: Path,
    shape: Architecture,
    float32: bool,
) -> dict[str, StoredTensor]:
    widened = {name: stored for name, stored in original.items() if float32 and is_trained(shape, name)}
    widened = {name: replace(each, dtype="F32", size=stored_size("F32", each.shape)) for name, each in widened.items()}
    written = create_files(original | widened, folder)
    places: dict[str, list[StoredTensor]] = defaultdict(list)
    for name, target in written.items():
        if not is_trained(shape, name):
            _copy_bytes(original[name], target)
            continue
        for piece, place in table_pieces(name, target).items():
            places[TIED_COPIES.get(piece, piece) if shape.tied_embeddings else piece].append(place)
    for name, tensor in tensors:
        for place in places.pop(name):
            write_values(tensor.reshape(-1).split(_COPY_BYTES // 4), place)
        del tensor  # before the next one is made
    if places:
        raise JobError(f"the export to {folder.parent} got no value for {', '.join(list(places)[:5])}")
    return written


def _publish(staging: Path, folder: Path) -> None:
    """An earlier model's files go first: transformers would prefer its model.safetensors to the new shards."""
    for stale in (folder / _CONFIG_FILE, *folder.glob("model*.safetensors")):
        stale.unlink(missing_ok=True)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG_FILE):
        os.replace(path, folder / path.name)


def create_files(original: dict[str, StoredTensor], folder: Path) -> dict[str, StoredTensor]:
    """Writes the headers, and returns where each tensor is to go."""
    by_file: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, stored in original.items():
        by_file[stored.path.name][name] = stored
    return {
        name: stored
        for file_name, contents in by_file.items()
        for name, stored in _create_file(folder / file_name, contents).items()
    }


def _create_file(path: Path, contents: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Four-byte items come first, so that every tensor is aligned.
    for name, stored in sorted(contents.items(), key=lambda item: (item[1].dtype != "F32", item[1].offset)):
        header[name] = {"dtype": stored.dtype, "shape": stored.shape, "data_offsets": (end, end + stored.size)}
        starts[name] = end
        end += stored.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: replace(contents[name], path=path, offset=8 + len(text) + start) for name, start in starts.items()}


def write_values(parts: Iterable[torch.Tensor], place: StoredTensor) -> None:
    with place.path.open("r+b") as file:
        file.seek(place.offset)
        for part in parts:
            file.write(part.to("cpu", TORCH_DTYPES[place.dtype]).view(torch.uint8).numpy().data)


def _copy_bytes(source: StoredTensor, target: StoredTensor) -> None:
    with source.path.open("rb") as reader, target.path.open("r+b") as writer:
        reader.seek(source.offset)
        writer.seek(target.offset)
        for done in range(0, source.size, _COPY_BYTES):
            writer.write(reader.read(min(_COPY_BYTES, source.size - done)))


def write_index_and_companions(
    origin: Path, folder: Path, written: dict[str, StoredTensor], rollouts: int | None = None
) -> None:
    age = {} if rollouts is None else {ROLLOUTS_KEY: rollouts}
    index = {
        "metadata": {"total_size": sum(stored.size for stored in written.values()), **age},
        "weight_map": {name: stored.path.name for name, stored in sorted(written.items())},
    }
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))
    for path in origin.iterdir():
        if path.is_file() and not path.name.endswith(_WEIGHT_SUFFIXES):
            shutil.copyfile(path, folder / path.name)


def declare_dtype(folder: Path, dtype: str) -> None:
    """Otherwise transformers and SGLang would round the weights again as they load them."""
    path = folder / _CONFIG_FILE
    config = json.loads(path.read_text(encoding="utf-8-sig"))
    for section in (config, config.get("text_config") or {}):
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
    path.write_text(json.dumps(config, indent=2))
