"""The critic's settings: the job's, but for those that its flags or its role's overrides change."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from slimecp.config.checks import training_problems
from slimecp.config.defaults import with_defaults
from slimecp.config.flags import flags_of
from slimecp.config.freezing import freezing_problems
from slimecp.config.job import FLAGS, SECTIONS, Config
from slimecp.config.parser import Arguments
from slimecp.config.sections.critic import default_critic_folder
from slimecp.errors import UsageError


@cache
def _keys(*sections: str) -> frozenset[str]:
    return frozenset(item.key for section in sections for item in flags_of(SECTIONS[section]))


_FLAG_OF = {key: f"critic_{key}" for key in ("lr", "lr_warmup_iters", "load", "save")}
_MAY_DIFFER = _keys("optimizer") | {
    *("gamma", "lambd", "value_clip", "calculate_per_token_loss", "init_method_std", "no_load_optim", "no_save_optim"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "keep_last_checkpoints"),
}
_ACTORS_SECTIONS = ("distillation", "mtp")
_NOT_READ = _keys("algorithm", "hooks", "no_effect", *_ACTORS_SECTIONS) | {
    "untie_embeddings_and_output_weights",
    "ref_load",
}


def apply_roles(arguments: Arguments, roles: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The actor's overrides become the job's. Returns the values given for the critic, which does not inherit them."""
    command_line, overrides = arguments.values, dict(roles.get("critic", {}))
    arguments.values = job = _without_none(command_line | roles.get("actor", {}))
    if job.get("advantage_estimator") != "ppo":
        if overrides:
            arguments.notices.append("No effect (without --advantage-estimator ppo): the critic's overrides")
        return {}
    for key, flag_key in _FLAG_OF.items():
        value = overrides.pop(key, None)
        if value is not None and job.setdefault(flag_key, value) != value:
            arguments.problems.append(f"the critic's {key} is {value}, but {FLAGS[flag_key].name} is {job[flag_key]}")
    for key, value in overrides.items():
        if key in _MAY_DIFFER or value == job.get(key, FLAGS[key].default):
            continue
        if key in _keys("critic") and key not in job:
            job[key] = value
        elif key in _NOT_READ:
            arguments.notices.append(f"No effect (only the actor's value is read): the critic's {key}")
        else:
            arguments.problems.append(
                f"the critic's {key} is refused: it shares the actor's model, layout, batches and times of saving"
            )
    own = {key: value for key, value in (command_line | overrides).items() if key in _MAY_DIFFER}
    own |= {key: job[_FLAG_OF[key]] for key in ("lr", "lr_warmup_iters") if _FLAG_OF[key] in job}
    if "critic_lr_warmup_iters" in job and "lr_warmup_fraction" not in overrides:
        own.pop("lr_warmup_fraction", None)
    return _without_none({key: value for key, value in job.items() if key not in _MAY_DIFFER} | own)


def with_critic(config: Config, given: dict[str, Any]) -> Config:
    """Records what `apply_roles` returned."""
    if not config.algorithm.use_critic:
        return config
    values = with_defaults(given, config.device, config.known_architecture)
    # Equal ones are left out, so that they follow a later change to the job's, such as the planner tries.
    job = {key: value for name in SECTIONS for key, value in vars(getattr(config, name)).items()}
    overrides = {key: values[key] for key in sorted(_MAY_DIFFER) if values[key] != job[key] or key == "lr_decay_iters"}
    save = config.critic.critic_save or (config.checkpoint.save and default_critic_folder(config.checkpoint.save))
    critic = replace(config.critic, critic_lr=values["lr"], critic_save=save, overrides=overrides)
    return replace(config, critic=replace(critic, stays_on_device=given.get("offload_train") is False))


def critic_config(config: Config) -> Config:
    """What the critic's trainer is built from."""
    values = config.critic.overrides | {"save": config.critic.critic_save, "save_debug_train_data": None}
    values |= {"profile_dir": None}  # these two hold the actor's files
    sections = {
        name: replace(getattr(config, name), **{key: values[key] for key in _keys(name) & values.keys()})
        for name in SECTIONS
    }
    given = config.given - {"lr_decay_iters"} | ({"lr_decay_iters"} if values.get("lr_decay_iters") else set())
    sections["critic"] = replace(sections["critic"], actor=config)
    sections |= {name: SECTIONS[name]() for name in _ACTORS_SECTIONS}
    model = config.known_architecture and config.known_architecture.with_draft(())
    config = replace(config, **sections, given=frozenset(given), known_architecture=model)
    try:
        return config.with_length(config.rollout.num_rollout, config.rollout.num_rollout_per_epoch)
    except UsageError as error:
        raise UsageError(f"for the critic, {error}") from None


def other_role(config: Config) -> Config:
    return config.critic.actor or critic_config(config)


def critic_problems(config: Config) -> Iterator[str]:
    algorithm, save, own_save = config.algorithm, config.checkpoint.save, config.critic.critic_save
    if not algorithm.use_critic:
        return
    if algorithm.loss_type == "sft_loss" or not algorithm.compute_advantages_and_returns:
        yield "--advantage-estimator ppo trains a critic for advantages, and this job computes or uses none"
    if own_save and not save:
        yield "--critic-save needs --save: the two checkpoints are committed together"
    elif own_save and save and Path(own_save).resolve() == Path(save).resolve():
        yield f"the critic would overwrite the actor's checkpoints in {save}; give it a folder of its own, or none"
    try:
        own = critic_config(config)
    except UsageError as error:
        yield str(error)
        return
    shared = set(training_problems(config))
    yield from (f"for the critic, {each}" for each in training_problems(own) if each not in shared)
    if own.known_architecture:
        shared = set(freezing_problems(config))
        yield from (f"for the critic, {each}" for each in freezing_problems(own) if each not in shared)


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
