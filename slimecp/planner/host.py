"""The host's time for a micro-batch, which is the same at any length: it goes into launching kernels."""

from slimecp.config import Config
from slimecp.planner.hardware import PRODUCT_EFFICIENCY, gpu_of

# For one layer, in forward; backward takes twice as long.
LAYER_SECONDS = 5e-4


def host_bound_tokens(config: Config) -> int:
    """A micro-batch with fewer tokens leaves the card waiting for the host."""
    model, parallel = config.architecture, config.parallel
    ranks = parallel.tensor_model_parallel_size * parallel.context_parallel_size
    return int(model.layers * LAYER_SECONDS * ranks * gpu_of(config).flops * PRODUCT_EFFICIENCY / model.token_flops)
