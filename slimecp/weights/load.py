"""Fills a rank's parameters from any kind of source, reading only its share."""

from collections.abc import Sequence

from slimecp.blocks.table import Entry
from slimecp.config import Architecture
from slimecp.weights.check import locate_tiles
from slimecp.weights.dcp_load import read_tiles
from slimecp.weights.hf_load import load_hf_weights
from slimecp.weights.shards import Shard
from slimecp.weights.start import Format, WeightSource


def load_weights(source: WeightSource, shape: Architecture, table: Sequence[Entry], shards: Sequence[Shard]) -> None:
    if source.format is Format.HUGGING_FACE:
        load_hf_weights(source.folder, shape, table, shards)
        return
    tiles = locate_tiles(source, shape, table)
    for shard in shards:
        matrix = shard.matrix.zero_()  # padding rows have no source
        for block in shard.blocks():
            read_tiles(tiles[block.tensor.name], matrix[block.in_parameter], block.row, block.column)
