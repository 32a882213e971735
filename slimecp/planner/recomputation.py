"""How a job's flags, and the room on its cards, decide what a stage keeps for backward."""

from slimecp.blocks.recomputation import Run, StageShare, plain_runs
from slimecp.config import Config

USABLE = 0.9  # of a card, for keeping. The rest is against what the plan does not know


def flagged_runs(config: Config, layers: int) -> tuple[Run, ...]:
    """With nothing kept, which takes the least memory that the flags allow."""
    parallel = config.parallel
    if parallel.recompute_granularity == "auto":
        return plain_runs(layers, "uniform", 1)
    return plain_runs(layers, parallel.recompute_method, parallel.recompute_num_layers)


def chosen_runs(config: Config, stage: StageShare, may_save: int) -> tuple[Run, ...]:
    """For one micro-batch, which may hold `may_save` bytes between forward and backward."""
    granularity, runs = config.parallel.recompute_granularity, flagged_runs(config, len(stage.layers))
    return stage.keeping(runs, may_save, freely=granularity == "auto") if granularity in ("full", "auto") else runs
