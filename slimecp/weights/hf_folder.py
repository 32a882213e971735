"""Finds a table's tensors inside a folder of safetensors files, as byte ranges. Reads headers only."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from slimecp.blocks import Architecture
from slimecp.blocks.fp8 import BLOCK, SCALE_SUFFIX, scale_shape
from slimecp.blocks.table import HfTensor
from slimecp.errors import UsageError

INDEX_FILE = "model.safetensors.index.json"
ROLLOUTS_KEY = "slimecp_rollouts_trained"  # in the metadata of an export's index
FP8, _FLOATS = "F8_E4M3", ("F32", "BF16", "F16")
ITEM_SIZES = {"F32": 4, "BF16": 2, "F16": 2, FP8: 1, "I32": 4}
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
TIED_COPIES = {OUTPUT: EMBEDDING, "output_projection.weight": "embed_tokens.weight"}  # some checkpoints store both
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)$")
_SHOWN_PROBLEMS = 8


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int  # from the start of the file
    size: int  # in bytes
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]
    scale: "StoredTensor | None" = None  # of one in block FP8


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint, under the name that it has on disk."""
    return {name: tensor for path in _weight_files(folder) for name, tensor in _read_header(path).items()}


def with_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each FP8 matrix takes in its scales, which are no longer listed."""
    scaled = {name for name, each in tensors.items() if each.dtype == FP8 and name + SCALE_SUFFIX in tensors}
    scales = {name + SCALE_SUFFIX for name in scaled}
    return {
        name: replace(each, scale=tensors[name + SCALE_SUFFIX]) if name in scaled else each
        for name, each in tensors.items()
        if name not in scales
    }


def plain_name(name: str) -> str:
    """The same for the text model under either prefix, and for all of a layer's experts, fused or one by one."""
    return re.sub(r"(?<=\.experts)\..*", "", name.replace("model.language_model.", "model."))


def exported_rollouts(folder: Path) -> int | None:
    """How many rollouts the export in `folder` was trained on, if there is one that says so."""
    try:
        return int(json.loads((folder / INDEX_FILE).read_bytes())["metadata"][ROLLOUTS_KEY])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_trained(shape: Architecture, name: str) -> bool:
    """Of a tensor on disk. An export copies the others: constants, and the parts that the trainer does not hold."""
    return not (shape.leaves_untrained(name) or name in shape.buffers or name.endswith(".rotary_emb.inv_freq"))


def table_pieces(name: str, stored: StoredTensor) -> dict[str, StoredTensor]:
    """What a tensor on disk holds, under the names that tables use. Fused experts are consecutive in the file."""
    name = name.replace("model.language_model.", "model.", 1)
    fused = _FUSED_EXPERTS.match(name)
    if not fused or len(stored.shape) != 3:
        return {name: stored}
    experts, rows, _ = stored.shape
    projections = ("gate_proj", "up_proj") if fused[2] == "gate_up_proj" else ("down_proj",)
    if not experts or rows % len(projections):
        return {name: stored}
    names = [f"{fused[1]}.{expert}.{projection}.weight" for expert in range(experts) for projection in projections]
    if stored.scale and (len(stored.scale.shape) != 3 or (len(projections) > 1 and rows % (2 * BLOCK))):
        return {name: stored}

    def cut(whole: StoredTensor, position: int) -> StoredTensor:
        size, shape = whole.size // len(names), (whole.shape[1] // len(projections), whole.shape[2])
        scale = whole.scale and cut(whole.scale, position)
        return replace(whole, offset=whole.offset + position * size, size=size, shape=shape, scale=scale)

    return {piece: cut(stored, position) for position, piece in enumerate(names)}


def locate_tensors(folder: Path, shape: Architecture, wanted: dict[str, HfTensor]) -> dict[str, StoredTensor]:
    """Refuses a checkpoint that does not hold exactly the wanted tensors, so nothing trains from random weights."""
    found = {
        piece: tensor
        for name, stored in shape.in_same_parts(with_scales(read_headers(folder)), wanted).items()
        if is_trained(shape, name)
        for piece, tensor in table_pieces(name, stored).items()
    }
    for name in TIED_COPIES.keys() - wanted.keys():
        found.pop(name, None)
    problems = [f"{name} is missing" for name in wanted if name not in found]
    for name, tensor in found.items():
        if tensor.dtype not in _FLOATS and not tensor.scale:
            problems.append(f"{name} has dtype {tensor.dtype}; quantised tensors must be FP8, with {SCALE_SUFFIX[1:]}")
        elif (scale := tensor.scale) and not (
            len(tensor.shape) == 2 and scale.dtype in _FLOATS and scale.shape == scale_shape(tensor.shape)
        ):
            found_scales = f"{scale.dtype} {list(scale.shape)}"
            problems.append(f"{name} has scales {found_scales}, not one number for each block of {BLOCK} x {BLOCK}")
        elif name in wanted and tensor.shape != wanted[name].shape:
            problems.append(f"{name} has shape {list(tensor.shape)}, not {list(wanted[name].shape)}")
    refuse_mismatches(folder, problems, unknown=[name for name in found if name not in wanted])
    return found


def refuse_mismatches(folder: Path, problems: Sequence[str], unknown: Sequence[str]) -> None:
    """Some of each kind are shown, because together they reveal a renamed tensor."""
    lines = []
    extras = [f"{name} is not part of the model that config.json describes" for name in unknown]
    for kind in (list(dict.fromkeys(problems)), extras):
        lines += kind[:_SHOWN_PROBLEMS]
        if len(kind) > _SHOWN_PROBLEMS:
            lines.append(f"and {len(kind) - _SHOWN_PROBLEMS} more")
    if lines:
        raise UsageError("\n  ".join([f"the weights in {folder} do not match the model:", *lines]))


def _weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not index.exists():
        if not (folder / "model.safetensors").exists():
            raise UsageError(f"{folder} holds neither model.safetensors nor {INDEX_FILE}")
        return [folder / "model.safetensors"]
    try:
        paths = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is not a safetensors index: {error!r}") from None
    if missing := [path.name for path in paths if not path.exists()]:
        raise UsageError(f"{folder} lacks {', '.join(missing)}, named in {INDEX_FILE}")
    return paths


def _read_header(path: Path) -> dict[str, StoredTensor]:
    # The library checks the file, truncation included, but does not tell where each tensor lies.
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, item in header.items():
        start, stop = item["data_offsets"]
        tensors[name] = StoredTensor(path, 8 + length + start, stop - start, item["dtype"], tuple(item["shape"]))
    return tensors


def stored_size(dtype: str, shape: tuple[int, ...]) -> int:
    return ITEM_SIZES[dtype] * math.prod(shape)
