"""Whether the model, the batch and the engines can be split as the flags ask."""

from collections.abc import Iterator

from slimecp.blocks import Moe
from slimecp.config.fp8 import fp8_problems
from slimecp.config.job import Config


def layout_problems(config: Config) -> Iterator[str]:
    split = config.parallel
    if config.world_size % config.model_parallel_size:
        yield (
            f"{config.world_size} training GPUs (--actor-num-nodes x --actor-num-gpus-per-node) are not a multiple of "
            f"--tensor-model-parallel-size {split.tensor_model_parallel_size} x --pipeline-model-parallel-size "
            f"{split.pipeline_model_parallel_size} x --context-parallel-size {split.context_parallel_size}"
        )
    if config.known_architecture is not None:
        for spec in config.architecture.specs:
            yield from spec.split_problems(split.tensor_model_parallel_size, split.expert_model_parallel_size)
        yield from _pipeline_problems(config)
        yield from _expert_problems(config)
    yield from _batch_problems(config)


def _pipeline_problems(config: Config) -> Iterator[str]:
    split, layers = config.parallel, config.architecture.layers
    stages = split.pipeline_model_parallel_size
    ends = {
        "--decoder-first-pipeline-num-layers": split.decoder_first_pipeline_num_layers,
        "--decoder-last-pipeline-num-layers": split.decoder_last_pipeline_num_layers,
    }
    uneven = " and ".join(f"{name} {count}" for name, count in ends.items() if count)
    if uneven and stages == 1:
        yield f"{uneven} needs --pipeline-model-parallel-size above 1"
    elif sum(config.stage_layers) != layers or min(config.stage_layers) < 1:
        advice = f"given {uneven}" if uneven else "unless --decoder-last-pipeline-num-layers evens out the rest"
        yield f"--pipeline-model-parallel-size {stages} cannot split the model's {layers} layers, {advice}"


def _expert_problems(config: Config) -> Iterator[str]:
    split = config.parallel
    size = split.expert_model_parallel_size
    if config.architecture.find(Moe) is None:
        if size > 1:
            yield f"--expert-model-parallel-size {size} needs a model with experts"
        return
    if split.expert_tensor_parallel_size > 1:
        yield "--expert-tensor-parallel-size must be 1: experts are not split; raise --expert-model-parallel-size"
    stage_ranks = config.world_size // split.pipeline_model_parallel_size
    if stage_ranks % size:
        yield f"--expert-model-parallel-size {size} does not divide the {stage_ranks} GPUs of a pipeline stage"


def _batch_problems(config: Config) -> Iterator[str]:
    split, rollout, ranks = config.parallel, config.rollout, config.data_parallel_size
    if split.balance_by_flops and not config.packs:
        yield "--balance-by-flops needs --use-dynamic-batch-size"
    step, samples = rollout.global_batch_size, rollout.samples_per_rollout
    made = f"the {samples} samples of a rollout (--rollout-batch-size x --n-samples-per-prompt)"
    if step > samples:
        yield f"--global-batch-size {step} exceeds {made}"
    elif samples // step != rollout.num_steps_per_rollout:
        yield f"--num-steps-per-rollout {rollout.num_steps_per_rollout} x --global-batch-size {step} is not {made}"
    if config.packs:
        if step < ranks:
            yield f"--global-batch-size {step} leaves some of the {ranks} data-parallel ranks without a sample"
    elif step % (split.micro_batch_size * ranks):
        yield (
            f"--global-batch-size {step} is not a multiple of --micro-batch-size {split.micro_batch_size} x {ranks} "
            "data-parallel ranks; change it, or give --use-dynamic-batch-size"
        )


def engine_problems(config: Config) -> Iterator[str]:
    cluster = config.cluster
    yield from fp8_problems(config)
    if config.debug.debug_train_only:
        return
    gpus, per_engine = cluster.rollout_num_gpus, cluster.rollout_num_gpus_per_engine
    if cluster.rollout_external_engine_addrs:
        if cluster.colocate:
            yield "--colocate cannot be combined with --rollout-external-engine-addrs"
    elif config.fleets.models:
        pass  # each of their groups is checked by itself
    elif gpus == 0 or gpus % per_engine:
        yield f"--rollout-num-gpus {gpus} is not a positive multiple of --rollout-num-gpus-per-engine {per_engine}"
    elif per_engine > cluster.num_gpus_per_node and per_engine % cluster.num_gpus_per_node:
        yield (
            f"--rollout-num-gpus-per-engine {per_engine} spans nodes, so it must be a multiple of "
            f"--num-gpus-per-node {cluster.num_gpus_per_node}"
        )
    if cluster.colocate and gpus > config.world_size:
        yield f"--colocate shares the trainer's {config.world_size} GPUs, but --rollout-num-gpus is {gpus}"
    if cluster.update_weight_transport == "disk" and not cluster.update_weight_disk_dir:
        yield "--update-weight-transport disk needs --update-weight-disk-dir"
    if config.engine.sglang_router_ip and not config.engine.sglang_router_port:
        yield "--sglang-router-ip needs --sglang-router-port"
