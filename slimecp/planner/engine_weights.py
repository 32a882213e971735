"""The size of the model as the engines hold it, which is also what a weight sync sends."""

import functools
import math
from collections.abc import Iterable

from slimecp.blocks import Architecture, Layer
from slimecp.blocks.fp8 import BLOCK, is_usually_quantised
from slimecp.blocks.table import Entry, table_tensors
from slimecp.config import Config
from slimecp.config.fp8 import has_fp8_weights
from slimecp.planner.parameters import ParameterCounts


def engine_weight_bytes(config: Config) -> int:
    """Over all of an engine's ranks."""
    codes = fp8_parameters(config.architecture) if has_fp8_weights(config) else 0
    return config.dtype_bytes * (ParameterCounts(config.architecture).total - codes) + codes + 4 * codes // BLOCK**2


def fp8_parameters(model: Architecture) -> int:
    """Those that take one byte each in an FP8 engine."""
    return sum(map(_of_layer, model.stack)) + sum(_quantised(addition.entries) for addition in model.additions)


@functools.cache
def _of_layer(layer: Layer) -> int:
    return _quantised(layer.entries(""))


def _quantised(entries: Iterable[Entry]) -> int:
    return sum(math.prod(each.shape) for name, each in table_tensors(entries).items() if is_usually_quantised(name))
