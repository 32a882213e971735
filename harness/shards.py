"""The shards that the ranks of a job hold, worked out from the weight table without building a model."""

import torch

from slimecp.blocks.table import Part, Split
from slimecp.weights.shards import Shard, WeightGatherer


def held_by(config, table, rank):
    """The cut, the number of cuts and the dtype, by position in the table. Ranks are numbered as Megatron does."""
    stages, parallel = config.stage_layers, config.parallel
    stage = rank // (config.world_size // len(stages))
    layers = range(sum(stages[:stage]), sum(stages[: stage + 1]))
    cuts_of = {Split.NONE: 1, Split.EXPERTS: parallel.expert_model_parallel_size}
    held = {}
    for index, entry in enumerate(table):
        if entry.part.precedes_layers:
            is_tied = entry.part is Part.EMBEDDING and config.architecture.tied_embeddings
            is_here = stage == 0 or (is_tied and stage == len(stages) - 1)
        else:
            is_here = stage == len(stages) - 1 if entry.layer is None else entry.layer in layers
        if is_here:
            cuts = cuts_of.get(entry.split, parallel.tensor_model_parallel_size)
            held[index] = rank % cuts, cuts, torch.float32 if entry.float32 else getattr(torch, config.dtype)
    return held


def empty_shards(config, table, rank, device="cpu"):
    return [
        Shard(table[index], cut, cuts, torch.empty(table[index].local_shape(cuts), dtype=dtype, device=device))
        for index, (cut, cuts, dtype) in held_by(config, table, rank).items()
    ]


def lone_gatherer(config):
    """A `WeightGatherer` for a rank whose peers are not there to say what they hold."""

    class LoneGatherer(WeightGatherer):
        def _everyones_share(self, own):
            return [held_by(config, self._table, rank) for rank in range(config.world_size)]

    return LoneGatherer
