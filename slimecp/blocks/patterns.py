"""Chooses parameters by regular expressions on the names that slime's Megatron model gives them."""

import re
from collections.abc import Iterator, Sequence

from slimecp.blocks.architecture import Architecture
from slimecp.blocks.megatron_names import WRAPPER
from slimecp.blocks.model_table import EMBEDDING_PARAMETER, OUTPUT_PARAMETER, megatron_name
from slimecp.blocks.table import Entry
from slimecp.errors import UsageError

type ParameterKey = tuple[int | None, str]  # an entry's layer and parameter


def matching_parameters(model: Architecture, table: Sequence[Entry], patterns: Sequence[str]) -> set[ParameterKey]:
    """A pattern that finds none of Megatron's names is tried on the checkpoint's. Each must find something."""
    tensors = [(entry, tensor) for entry in table for tensor in entry.tensors]
    megatron_names = [pair for entry in table for pair in _megatron_names(model, entry)]
    matched: set[str] = set()
    for pattern in patterns:
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
        found = {tensor for name, tensor in megatron_names if search(name)}
        found = found or {tensor.name for _, tensor in tensors if search(tensor.name)}
        if not found:
            kinds = dict.fromkeys(re.sub(r"(?<=layers\.)\d+|(?<=weight)\d+", "N", name) for name, _ in megatron_names)
            raise UsageError(f"{pattern!r} matches no parameter of this model, which has {', '.join(kinds)}")
        matched |= found
    chosen = {(entry.layer, entry.parameter): tensor for entry, tensor in tensors if tensor.name in matched}
    for entry, tensor in tensors:
        if tensor.name not in matched and (other := chosen.get((entry.layer, entry.parameter))):
            raise UsageError(f"the patterns match {other.name} but not {tensor.name}, and those are one parameter here")
    return set(chosen)


def _megatron_names(model: Architecture, entry: Entry) -> Iterator[tuple[str, str]]:
    """For each of the entry's tensors, the name of Megatron's parameter that holds it, and its own."""
    megatron, tensors = megatron_name(model, entry), entry.tensors
    layer = "" if entry.layer is None else f"decoder.layers.{entry.layer}."
    for position, tensor in enumerate(tensors):
        name = megatron.name
        if megatron.wrapped:
            name = WRAPPER + tensor.name.removeprefix(model.names.layer.format(entry.layer))
        elif megatron.experts:
            name += str(position * megatron.experts // len(tensors))
        yield layer + name, tensor.name
        if model.tied_embeddings and entry.parameter == EMBEDDING_PARAMETER:
            yield OUTPUT_PARAMETER, tensor.name
