"""How far packing fills micro-batches, and how many it makes, where no flag says."""

from bisect import bisect_right

from slimecp.config import Config
from slimecp.planner.estimate import Estimator
from slimecp.planner.host import host_bound_tokens
from slimecp.planner.recomputation import USABLE
from slimecp.planner.workload import Workload, implied_context, token_budget

_AMPLE_TOKENS = 16384  # for each CP rank. Larger micro-batches keep a card no busier
PER_WAITING_STAGE = 8  # micro-batches, with which a pipeline idles for a ninth of the step


def packing_budget(config: Config, capacity: int | None = None) -> int | None:
    """Tokens over all CP ranks, or None if micro-batches are counted in samples. `capacity` is a card's bytes.

    By default it is the planned context. A job whose plan does not fit may still run, on samples that are shorter
    than its flags allow, so its packs get only what does fit.
    """
    if not config.chooses_budget:
        return token_budget(config)
    context = implied_context(config)
    tokens = context.length
    if not context.from_flags:
        tokens = min(tokens, _AMPLE_TOKENS * config.parallel.context_parallel_size)
    if capacity is None:
        return tokens
    estimator = Estimator(config, capacity)

    def peak(length: int) -> int:
        usages = [
            usage for stage in estimator.stages(config, Workload(length, length)) for usage in stage.phases.values()
        ]
        return max(usage.total if config.device == "cuda" else usage.tensors for usage in usages)

    if peak(tokens) <= capacity:
        return tokens
    # Weights and optimizer state alone may take more than the usable share.
    limit = max(USABLE * capacity, (peak(1) + capacity) / 2)
    return max(bisect_right(range(1, tokens), min(limit, capacity), key=peak), 1)


def least_micro_batches(config: Config, tokens: int) -> int:
    """For a replica with that many tokens in a step. More fill a pipeline better, until the host is the limit."""
    stages = config.parallel.pipeline_model_parallel_size
    if stages == 1 or not config.chooses_budget:
        return 1
    return max(stages, min(PER_WAITING_STAGE * (stages - 1), tokens // host_bound_tokens(config)))
