"""A config for each group of like engines, as if the job had no others. Engines and the planner read only those."""

from collections.abc import Iterator
from dataclasses import replace

from slimecp.config.fp8 import EngineSplit, has_fp8_weights
from slimecp.config.job import Config
from slimecp.config.passthrough import ROUTER_PREFIX, SERVER_PREFIX, passthrough_tokens, split_passthrough
from slimecp.config.sections.fleets import EngineGroup, Role, ServedModel
from slimecp.config.sections.routing import RoutingConfig
from slimecp.config.yaml_files import override_passthrough

# The other --sglang-* flags may describe the policy: its draft, its context, its experts or its precision.
_FOR_EVERY_MODEL = ("api-key", "admin-api-key", "mem-fraction-static", "watchdog-timeout")


def rollout_groups(config: Config) -> list[Config]:
    """Those that divide --rollout-num-gpus, in the order of their GPUs."""
    if not config.fleets.models:
        return [config] if config.cluster.rollout_num_gpus else []
    policy, *frozen = config.fleets.models
    return [
        *(_of_group(config, group, "policy", "") for group in policy.groups),
        *(_of_group(_as_frozen(config, each), group, "frozen", each.name) for each in frozen for group in each.groups),
    ]


def evaluation_group(config: Config) -> Config | None:
    """They are like the policy's first engines, on GPUs of their own."""
    fleets = config.fleets
    if not (fleets.eval_num_gpus and config.eval.eval_interval) or why_evaluation_needs_no_gpus(config):
        return None
    like = _with_own_router(next((each for each in rollout_groups(config) if each.fleets.role == "policy"), config))
    passed = split_passthrough(like.engine.server_args, ())[1]
    if any(name.startswith("--sglang-speculative-draft-model") for name in passed):  # an export would overwrite it
        passed = {name: values for name, values in passed.items() if not name.startswith("--sglang-speculative-")}
    like = replace(
        like,
        cluster=replace(like.cluster, colocate=False, offload_rollout=False, update_weight_transport="disk"),
        engine=replace(like.engine, server_args=passthrough_tokens(passed, SERVER_PREFIX)),
    )
    size = fleets.eval_num_gpus_per_engine or config.cluster.rollout_num_gpus_per_engine
    return _of_group(like, EngineGroup(fleets.eval_num_gpus, size), "evaluation", "evaluation")


def engine_groups(config: Config) -> list[Config]:
    """All that start engines."""
    groups = [*rollout_groups(config), evaluation_group(config)]
    return [each for each in groups if each and each.fleets.role != "placeholder"]


def policy_engine_count(config: Config) -> int:
    if not config.fleets.models:
        return config.cluster.engine_count
    return sum(each.gpus // each.gpus_per_engine for each in config.fleets.models[0].groups if not each.is_placeholder)


def why_evaluation_needs_no_gpus(config: Config) -> str | None:
    if config.debug.debug_train_only:
        return "there are no engines"
    is_idle = config.debug.debug_rollout_only or (config.only_evaluates and "num_rollout" in config.given)
    return "nothing is trained meanwhile" if is_idle else None


def group_problems(config: Config) -> Iterator[str]:
    cluster, fleets = config.cluster, config.fleets
    if fleets.models and cluster.rollout_external_engine_addrs:
        yield "--sglang-config cannot be combined with --rollout-external-engine-addrs"
    for group in engine_groups(config):
        if group is config:
            continue
        gpus, size = group.cluster.rollout_num_gpus, group.cluster.rollout_num_gpus_per_engine
        evaluates = group.fleets.role == "evaluation"
        subject = f"{'--eval-num-gpus' if evaluates else '--sglang-config'}: an engine of {size} GPUs"
        if gpus % size:
            yield f"--eval-num-gpus {gpus} is not a multiple of --eval-num-gpus-per-engine {size}"
        if size > cluster.num_gpus_per_node and size % cluster.num_gpus_per_node:
            yield f"{subject} spans nodes, but is no multiple of --num-gpus-per-node {cluster.num_gpus_per_node}"
        is_split_alike = EngineSplit.of(group, size) == EngineSplit.of(config, cluster.rollout_num_gpus_per_engine)
        if group.fleets.role != "frozen" and has_fp8_weights(config) and not is_split_alike:
            yield f"{subject} is split otherwise than the flags say, and FP8 weights are sent for one split only"
    if evaluation_group(config):
        if config.eval.val_data or config.eval.val_size:
            yield "--eval-num-gpus cannot be combined with --val-data or --val-size, which the trainer computes"
        if fleets.frozen and cluster.colocate and cluster.offload_rollout:
            yield (
                "--eval-num-gpus evaluates during training, when colocated frozen models have released their memory: "
                "remove --colocate, or give --no-offload-rollout"
            )


def _of_group(config: Config, group: EngineGroup, role: Role, name: str) -> Config:
    passed = split_passthrough(config.engine.server_args, ())[1]
    for key, value in group.overrides.items():
        override_passthrough(passed, SERVER_PREFIX + key.replace("_", "-"), value)
    role = "placeholder" if group.is_placeholder else role
    return replace(
        config,
        cluster=replace(
            config.cluster,
            rollout_num_gpus=group.gpus,
            rollout_num_gpus_per_engine=group.gpus_per_engine,
            rollout_external_engine_addrs=None,
        ),
        engine=replace(config.engine, server_args=passthrough_tokens(passed, SERVER_PREFIX)),
        fleets=replace(config.fleets, models=(), eval_num_gpus=0, role=role, name=name),
    )


def _as_frozen(config: Config, model: ServedModel) -> Config:
    config, cluster = _with_own_router(config), config.cluster
    passed = split_passthrough(config.engine.server_args, ())[1]
    kept = {name: values for name, values in passed.items() if name.removeprefix(SERVER_PREFIX) in _FOR_EVERY_MODEL}
    makes_room = cluster.colocate and cluster.offload_rollout
    return replace(
        config,
        cluster=replace(cluster, offload_rollout=makes_room, update_weight_transport="nccl"),
        checkpoint=replace(config.checkpoint, hf_checkpoint=str(model.path), hf_dir=model.folder),
        engine=replace(config.engine, server_args=passthrough_tokens(kept, SERVER_PREFIX)),
        known_architecture=model.architecture,
    )


def _with_own_router(config: Config) -> Config:
    """Nothing that these engines sample is trained on, so they record no experts either."""
    passed = split_passthrough(config.engine.router_args, ())[1]
    host = passthrough_tokens({name: passed[name] for name in passed.keys() & {"--router-host"}}, ROUTER_PREFIX)
    engine = replace(config.engine, sglang_router_ip=None, sglang_router_port=None, router_args=host)
    return replace(config, engine=engine, routing=RoutingConfig())
