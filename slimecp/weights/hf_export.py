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
from slimecp.blocks.fp8 import SCALE_SUFFIX, quantization_config, scale_shape
from slimecp.config.architecture import read_architecture, read_config_json
from slimecp.config.rope_override import with_rope
from slimecp.errors import JobError, UsageError
from slimecp.weights.fp8 import Fp8Format, stored_format
from slimecp.weights.hf_folder import (
    FP8,
    INDEX_FILE,
    ITEM_SIZES,
    ROLLOUTS_KEY,
    TIED_COPIES,
    StoredTensor,
    is_trained,
    read_headers,
    stored_size,
    table_pieces,
    with_scales,
)
from slimecp.weights.hf_load import TORCH_DTYPES, mapped_matrix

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
    fp8: Fp8Format | None = None,
) -> None:
    """Names, files and dtypes are those of `origin`, and what is not trained is copied from there.

    `float32` widens the trained tensors instead of rounding them to the dtype of `origin`. `shape` gives the rotary
    embedding, which the job may have overridden. `rollouts` is how many the weights have been trained on.
    `fp8` quantises the matrices that it names, whatever `origin` has.
    """
    if folder.resolve() == origin.resolve():
        raise UsageError(f"cannot export into {folder}: it is the model that the export copies from")
    stored_fp8 = stored_format(origin)
    fp8 = fp8 or (None if float32 else stored_fp8)
    with staged(folder) as staging:
        written = _write_weights(tensors, with_scales(read_headers(origin)), staging, shape, float32, fp8)
        write_index_and_companions(origin, staging, written, rollouts)
        if bool(fp8) != bool(stored_fp8):
            _declare_quantisation(staging, written, fp8)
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
    fp8: Fp8Format | None,
) -> dict[str, StoredTensor]:
    sources = dict(_as_released(original, fp8) if fp8 else original)
    layout = {name: _laid_out(name, each, float32 and is_trained(shape, name), fp8) for name, each in sources.items()}
    scales = {name + SCALE_SUFFIX: each.scale for name, each in layout.items() if each.scale}
    written = create_files(layout | scales, folder)
    places: dict[str, list[StoredTensor]] = defaultdict(list)
    for name, target in with_scales(written).items():
        if not is_trained(shape, name):
            _copy(name, sources[name], target, fp8)
            continue
        for piece, place in table_pieces(name, target).items():
            places[TIED_COPIES.get(piece, piece) if shape.tied_embeddings else piece].append(place)
    for name, tensor in tensors:
        for place in places.pop(name):
            _write(name, tensor, place, fp8)
        del tensor  # before the next one is made
    if places:
        raise JobError(f"the export to {folder.parent} got no value for {', '.join(list(places)[:5])}")
    return written


def _as_released(original: dict[str, StoredTensor], fp8: Fp8Format) -> Iterator[tuple[str, StoredTensor]]:
    """Released checkpoints in FP8 have their experts one by one, and every reader takes them so."""
    for name, stored in original.items():
        if fp8.quantises(name) and not stored.scale and len(stored.shape) == 3:
            stem = name.partition(".experts.")[0]
            pieces = table_pieces(name, stored).items()
            yield from ((f"{stem}.experts.{piece.partition('.experts.')[2]}", each) for piece, each in pieces)
        else:
            yield name, stored


def _laid_out(name: str, stored: StoredTensor, widen: bool, fp8: Fp8Format | None) -> StoredTensor:
    def changed(dtype: str, shape: tuple[int, ...]) -> StoredTensor:
        return replace(stored, dtype=dtype, shape=shape, size=stored_size(dtype, shape), scale=None)

    if not (fp8 and fp8.quantises(name)):
        return changed("F32" if widen else "BF16", stored.shape) if widen or stored.scale else stored
    unpacked = torch.empty(scale_shape(stored.shape), dtype=torch.float32, device="meta")
    scales = fp8.laid_out(name, unpacked, stored.shape[-2])
    dtype = "I32" if fp8.packs(name) else stored.scale.dtype if stored.scale else "F32"
    return replace(changed(FP8, stored.shape), scale=changed(dtype, tuple(scales.shape)))


def _write(name: str, tensor: torch.Tensor, place: StoredTensor, fp8: Fp8Format | None) -> None:
    if fp8 and place.scale:
        tensor, scales = fp8.quantised(name, tensor.view(place.shape))
        write_values([fp8.laid_out(name, scales, place.shape[-2]).reshape(-1)], place.scale)
    write_values(tensor.reshape(-1).split(_COPY_BYTES // 4), place)


def _copy(name: str, source: StoredTensor, target: StoredTensor, fp8: Fp8Format | None) -> None:
    pairs = [(source, target), *([(source.scale, target.scale)] if source.scale and target.scale else [])]
    if any(one.dtype != other.dtype for one, other in pairs):
        _write(name, mapped_matrix(source), target, fp8)
        return
    for pair in pairs:
        _copy_bytes(*pair)


def _declare_quantisation(folder: Path, written: dict[str, StoredTensor], fp8: Fp8Format | None) -> None:
    config = read_config_json(folder)
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)
    if fp8:
        matrices = (name for name, each in written.items() if name.endswith(".weight") and len(each.shape) > 1)
        plain = {name.removesuffix(".weight") for name in matrices if written[name].dtype != FP8} | {"lm_head"}
        plain |= {f"{name}_proj" for name in plain if name.endswith(".attn.qkv")}  # SGLang's name, in a vision tower
        config["quantization_config"] = quantization_config(sorted(plain))
    (folder / _CONFIG_FILE).write_text(json.dumps(config, indent=2))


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
    # Wider items come first, so that every tensor is aligned.
    for name, stored in sorted(contents.items(), key=lambda item: (-ITEM_SIZES.get(item[1].dtype, 2), item[1].offset)):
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
