"""A trainer rank's NCCL communicators, and what travels on each. The trainer opens these, and the plan counts them.

NCCL connects a communicator's rings, its trees and each pair of its ranks only when they are first needed, and every
connection has buffers on the GPU. So a rank should make those that it will use, and no others.
"""

from enum import Flag, auto

from slimecp.blocks.moe import Moe
from slimecp.config import Config


class Traffic(Flag):
    STATISTICS = auto()  # all-reduces of a few numbers
    SUMS = auto()  # all-reduces of any size
    GATHERS = auto()  # with reduce-scatters and broadcasts
    ALL_TO_ALL = auto()
    NEIGHBOURS = auto()


def group_traffic(config: Config, stage: int) -> dict[str, Traffic]:
    """For the groups of more than one rank, by Megatron's names. The weight gatherer has two more of its own."""
    parallel, model, stages = config.parallel, config.architecture, len(config.stage_layers)
    tp, cp = parallel.tensor_model_parallel_size, parallel.context_parallel_size
    ep, dp = parallel.expert_model_parallel_size, config.data_parallel_size
    algorithm, last = config.algorithm, stage == stages - 1
    whitens = last and algorithm.normalize_advantages and algorithm.compute_advantages_and_returns
    log_probs = Traffic.SUMS if last else Traffic(0)
    replays = Traffic.SUMS if config.routing.use_routing_replay else Traffic(0)
    images = model.tower is not None and stage == 0
    dp_traffic = (Traffic.STATISTICS if whitens else Traffic(0)) | (Traffic.GATHERS if images else Traffic(0))
    sizes_and_traffic = {
        "world": (config.world_size, Traffic.STATISTICS),
        "tp": (tp, Traffic.SUMS | Traffic.GATHERS),
        "cp": (cp, Traffic.GATHERS | log_probs),
        "dp_cp": (dp * cp, Traffic.GATHERS),
        "dp": (dp * bool(dp_traffic), dp_traffic),
        "tp_dp_cp": (tp * dp * cp * images, Traffic.ALL_TO_ALL),
        "pp": (stages, Traffic.NEIGHBOURS | replays),
        "embd": (min(stages, 2) * (model.tied_embeddings and (last or stage == 0)), Traffic.SUMS),
        "ep": (ep, Traffic.ALL_TO_ALL),
        "expt_dp": (dp * cp * tp // ep * bool(model.find(Moe)), Traffic.GATHERS),
    }
    return {name: traffic for name, (size, traffic) in sizes_and_traffic.items() if size > 1}


def communicator_count(config: Config) -> int:
    """The most that any rank has."""
    world, stages = config.world_size, len(config.stage_layers)
    # The gatherer's are within a stage and between stages. Neither is made for one rank, or for the whole world.
    gathering = 2 * (world > stages) if stages > 1 else world > config.cluster.actor_num_gpus_per_node
    return max(len(group_traffic(config, stage)) for stage in {0, stages - 1}) + gathering + broadcasts_weights(config)


def broadcasts_weights(config: Config) -> bool:
    cluster = config.cluster
    return not (cluster.colocate or cluster.update_weight_transport == "disk" or config.debug.debug_train_only)
