"""Where the host's time for a micro-batch, which is the same at any length, overtakes the card's."""

from slimecp.config import Config
from slimecp.planner.hardware import gpu_of
from slimecp.planner.step_time import Clock
from slimecp.planner.workload import Workload

_SAMPLE_TOKENS, _SAMPLES_PER_RANK = 4096, 4  # of the micro-batch from which the card's time is scaled


def host_bound_tokens(config: Config) -> int:
    """A micro-batch with fewer tokens leaves the card waiting for the host."""
    tokens = _SAMPLE_TOKENS * _SAMPLES_PER_RANK * config.parallel.context_parallel_size
    card = sum(Clock(config, gpu_of(config)).card_seconds(config, Workload(_SAMPLE_TOKENS, tokens)))
    host = 3 * sum(layer.host_seconds for layer in config.architecture.stack)  # backward takes two thirds
    return max(round(int(tokens * host / card), -3), 1000)
