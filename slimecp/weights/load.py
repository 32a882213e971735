"""Fills a rank's parameters from any kind of source."""

from collections.abc import Sequence

from slimecp.config import Architecture
from slimecp.errors import UsageError
from slimecp.weights.checkpoint_folder import WEIGHTS
from slimecp.weights.hf_load import load_hf_weights
from slimecp.weights.sharded import load_checkpoint_weights
from slimecp.weights.shards import Shard
from slimecp.weights.start import Format, WeightSource
from slimecp.weights.table import Entry


def load_weights(source: WeightSource, shape: Architecture, table: Sequence[Entry], shards: Sequence[Shard]) -> None:
    if source.format is Format.HUGGING_FACE:
        load_hf_weights(source.folder, table, shards)
    elif source.format is Format.OURS:
        load_checkpoint_weights(source.folder, WEIGHTS, shards)
    else:
        raise UsageError(f"{source.folder} is a slime checkpoint; give the Hugging Face folder instead")
