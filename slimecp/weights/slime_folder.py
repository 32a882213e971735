"""Finds a table's tensors inside one of slime's `torch_dist` checkpoints, which use the names of Megatron's GPTModel.

Values are stored as Hugging Face stores them, zero-centred norms included; only names and row orders differ.
`common.pt`, a pickle of slime's arguments, is never opened.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from slimecp.blocks import Architecture
from slimecp.blocks.megatron_names import WRAPPER, MegatronName
from slimecp.blocks.model_table import megatron_name, weight_table
from slimecp.blocks.table import Entry, HfTensor, matrix_shape
from slimecp.weights.dcp_folder import ChunkedTensor, Tile, read_metadata
from slimecp.weights.hf_folder import refuse_mismatches

_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)*optimizer\.|.*\._extra_state")
_MOST_VOCABULARY_PADDING = 128 * 64  # Megatron pads to a multiple of 128 x TP


@dataclass(frozen=True)
class _Place:
    """One way in which a tensor may be stored."""

    key: str
    shape: tuple[int, ...]  # of the stored tensor
    starts: tuple[int, ...] = (0,)  # the tensor is cut into equal runs of rows, stored from these rows on
    leading: tuple[int, ...] = ()  # its index along the axes that stack layers and experts

    def stacked(self, index: int, count: int) -> "_Place":
        return replace(self, shape=(count, *self.shape), leading=(index, *self.leading))


def locate_slime_tensors(folder: Path, shape: Architecture, wanted: Mapping[str, HfTensor]) -> dict[str, list[Tile]]:
    """Refuses a checkpoint that does not hold exactly the wanted tensors."""
    stored = _with_pieces_joined(shape, shape.in_same_parts(_weights(folder), wanted))
    found, used, problems = {}, set(), []
    known = {name: places for entry in weight_table(shape) for name, places in _places(shape, entry)}
    for name, tensor in wanted.items():
        places = known.get(name) or [_Place(name, tensor.shape)]  # a critic's head goes by slime's names already
        place = next((place for place in places if place.key in stored), None)
        if place is None:
            problems.append(f"{places[0].key} is missing")
            continue
        used.add(place.key)
        source = stored[place.key]
        is_padded = name in (shape.names.embedding, shape.names.output)
        if mismatch := source.mismatch(_with_padding(place, source) if is_padded else place.shape):
            problems.append(f"{place.key} {mismatch}")
            continue
        count = matrix_shape(tensor.shape)[0] // len(place.starts)
        runs = (source.tiles(count, start, run * count, place.leading) for run, start in enumerate(place.starts))
        found[name] = [tile for run in runs for tile in run]
    refuse_mismatches(folder, problems, unknown=[key for key in stored if key not in used])
    return found


def untrained_keys(folder: Path, shape: Architecture) -> list[str]:
    """The checkpoint's draft head and vision tower, which are not taken from it."""
    return [key for key in _weights(folder) if shape.leaves_untrained(key)]


def _weights(folder: Path) -> dict[str, ChunkedTensor]:
    tensors = read_metadata(folder).items()
    return {key.removeprefix("language_model."): tensor for key, tensor in tensors if not _NOT_WEIGHTS.match(key)}


def _with_pieces_joined(shape: Architecture, stored: dict[str, ChunkedTensor]) -> dict[str, ChunkedTensor]:
    for number, layer in enumerate(shape.stack):
        for megatron in layer.megatron_names.values():
            key = f"decoder.layers.{number}.{megatron.name}"
            if megatron.pieces and all(f"{key}.{piece}" in stored for piece in megatron.pieces):
                stored[key] = ChunkedTensor.joining([stored.pop(f"{key}.{piece}") for piece in megatron.pieces])
    return stored


def _with_padding(place: _Place, stored: ChunkedTensor) -> tuple[int, ...]:
    is_padded = len(stored.shape) == 2 and 0 < stored.shape[0] - place.shape[0] < _MOST_VOCABULARY_PADDING
    return (stored.shape[0], place.shape[1]) if is_padded else place.shape


def _places(shape: Architecture, entry: Entry) -> Iterator[tuple[str, list[_Place]]]:
    """Each of the entry's tensors, with the usual way first."""
    megatron, layer, tensors = megatron_name(shape, entry), entry.layer, entry.tensors
    for tensor, places in zip(tensors, _in_parameter(megatron, tensors), strict=True):
        if layer is not None:
            # slime once ran Qwen3-Next's attention inside its wrapper too.
            wrapped = _Place(WRAPPER + tensor.name.removeprefix(shape.names.layer.format(layer)), tensor.shape)
            in_layer = [wrapped] if megatron.wrapped else [*places, wrapped]
            places = [replace(place, key=f"decoder.layers.{layer}.{place.key}") for place in in_layer]
            # Layers that are all alike share one key.
            places += [replace(at, key=f"decoder.layers.{at.key}").stacked(layer, shape.layers) for at in in_layer]
        yield tensor.name, places


def _in_parameter(megatron: MegatronName, tensors: list[HfTensor]) -> Iterator[list[_Place]]:
    """All gate rows come before all up rows, whatever the TP that wrote them."""
    stacked = tensors[: len(tensors) // (megatron.experts or 1)]
    *firsts, height = accumulate((tensor.shape[0] for tensor in stacked), initial=0)
    starts = megatron.row_starts or [(first,) for first in firsts]
    for position, tensor in enumerate(tensors):
        expert, part = divmod(position, len(stacked))
        places = [_Place(key, (height, *tensor.shape[1:]), starts[part]) for key in megatron.keys or [megatron.name]]
        yield [place.stacked(expert, megatron.experts) for place in places] if megatron.experts else places
