"""The size of the model as the engines hold it, which is also what a weight sync sends."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from slimecp.blocks import Architecture, Layer, Spec
from slimecp.blocks.fp8 import BLOCK, is_usually_quantised
from slimecp.blocks.table import Entry, Split, table_tensors
from slimecp.config import Config
from slimecp.config.fp8 import has_fp8_weights
from slimecp.planner.parameters import ParameterCounts


def engine_weight_bytes(config: Config) -> int:
    """Over all of an engine's ranks."""
    codes = fp8_parameters(config.architecture) if has_fp8_weights(config) else 0
    return config.dtype_bytes * (_parameters(config.architecture) - codes) + codes + 4 * codes // BLOCK**2


@functools.cache
def _parameters(model: Architecture) -> int:
    return ParameterCounts(model).total


@functools.cache
def fp8_parameters(model: Architecture) -> int:
    """Those that take one byte each in an FP8 engine."""
    return sum(map(_of_layer, model.stack)) + sum(_quantised(addition.entries) for addition in model.additions)


@functools.cache
def _of_layer(layer: Layer) -> int:
    return _quantised(layer.entries(""))


def _quantised(entries: Iterable[Entry]) -> int:
    return sum(math.prod(each.shape) for name, each in table_tensors(entries).items() if is_usually_quantised(name))


@dataclass(frozen=True)
class BlockWeights:
    """Bytes over all of an engine's ranks."""

    dense: int  # that every token meets
    experts: int
    routed_share: float  # of the experts, that one token meets


@functools.cache
def block_weights(block: Spec, width: int, fp8: bool) -> BlockWeights:
    entries = block.entries("")
    groups = ([entry for entry in entries if (entry.split is Split.EXPERTS) == routed] for routed in (False, True))
    counts = [(sum(math.prod(entry.local_shape(1)) for entry in group), fp8 * _quantised(group)) for group in groups]
    (dense, _), (experts, _) = counts
    share = min((block.token_flops / 2 - dense) / experts, 1) if experts else 1  # a parameter costs two FLOPs
    dense_bytes, expert_bytes = (width * (count - codes) + codes for count, codes in counts)
    return BlockWeights(dense_bytes, expert_bytes, share)
