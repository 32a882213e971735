"""Builds a checked `Config` from the command line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from slimecp.blocks import Architecture
from slimecp.blocks.mtp import with_mtp
from slimecp.config import hub
from slimecp.config.architecture import read_architecture
from slimecp.config.checks import (
    data_problems,
    flag_problems,
    length_problems,
    refusals,
    run_problems,
    training_problems,
)
from slimecp.config.critic import apply_roles, critic_problems, with_critic
from slimecp.config.defaults import with_defaults
from slimecp.config.device import detect_device
from slimecp.config.engine_groups import group_problems
from slimecp.config.eval_sets import resolve_eval_sets
from slimecp.config.flags import flags_of
from slimecp.config.fp8 import engines_use_fp8
from slimecp.config.freezing import freezing_problems
from slimecp.config.job import SECTIONS, Config, Purpose
from slimecp.config.layout_checks import engine_problems, layout_problems
from slimecp.config.lora import lora_problems
from slimecp.config.mtp import mtp_problems
from slimecp.config.notices import notices
from slimecp.config.parser import Arguments, read_arguments
from slimecp.config.passthrough import ROUTER_PREFIX, SERVER_PREFIX, passthrough_tokens
from slimecp.config.prompt_sets import with_prompt_sets
from slimecp.config.role_file import read_roles
from slimecp.config.rope_override import Override
from slimecp.config.sections.fleets import ServedModel
from slimecp.config.served_models import read_served_models, with_frozen_weights
from slimecp.config.shapes import shape_problems
from slimecp.config.tower import asks_for_images, media_problems, stale_feature_problems, tower_problems
from slimecp.config.yaml_files import apply_custom_config
from slimecp.errors import UsageError


def parse_config(argv: Sequence[str], purpose: Purpose = "train", asynchronous: bool = False) -> Config:
    """Parses and checks the flags, raising one UsageError that lists the problems.

    "plan" assumes GPUs, opens only config.json and needs no data, reward or engine flags.
    "data" needs only the data flags, and the model only if its tokenizer is used.
    `asynchronous` is for train_async.py.
    """
    arguments = read_arguments(argv, f"slimecp {purpose}")
    problems = arguments.problems
    roles = {}
    if purpose != "plan":
        with _collecting(problems):
            apply_custom_config(arguments)
        with _collecting(problems):
            roles = read_roles(arguments)
    given_for_critic = apply_roles(arguments, roles)
    models: tuple[ServedModel, ...] = ()
    if purpose != "data" and "hf_checkpoint" in arguments.values:
        with _collecting(problems):
            models = read_served_models(arguments.values)
    unreadable = bool(problems)
    if purpose != "data":
        problems += refusals(arguments.values)
    architecture = None
    if purpose != "data" and (not unreadable or "hf_checkpoint" in arguments.values):
        try:
            architecture = _architecture(arguments)
        except UsageError as error:
            problems.insert(0, str(error))  # an unsupported family explains the flags that only it takes
    if unreadable:  # further checks would only complain about the values that were lost
        raise _usage_error(problems)

    if architecture is not None:
        with _collecting(problems):
            problems += shape_problems(arguments.values, architecture)
    config = _assemble(arguments, _device(arguments, purpose), architecture, asynchronous)
    config = with_critic(replace(config, fleets=replace(config.fleets, models=models)), given_for_critic)
    if purpose != "plan":
        with _collecting(problems):
            config = with_prompt_sets(config, _prompt_files(arguments))
    if purpose == "data":
        problems += [*data_problems(config), *length_problems(config)]
    else:
        problems += [
            *layout_problems(config),
            *training_problems(config),
            *engine_problems(config),
            *group_problems(config),
            *flag_problems(config),
            *freezing_problems(config),
            *lora_problems(config),
            *mtp_problems(config),
            *tower_problems(config, arguments.values),
            *critic_problems(config),
        ]
    if purpose == "train":
        with _collecting(problems):
            config = replace(config, eval=replace(config.eval, datasets=resolve_eval_sets(config)))
        problems += run_problems(config)
        if reference := config.checkpoint.ref_load:
            with _collecting(problems):
                hub.local_folder(reference, "--ref-load", hub.CONFIG_FILES)
        if teacher := config.distillation.opd_teacher_load:
            with _collecting(problems):
                hub.local_folder(teacher, "--opd-teacher-load", hub.CONFIG_FILES)
    problems += media_problems(config, arguments.values)
    if purpose == "train" and not problems:
        problems += stale_feature_problems(config)
    with _collecting(problems):
        config = config.with_length(config.rollout.num_rollout)
    if problems:
        raise _usage_error(problems)
    config = replace(config, notices=(*arguments.notices, *notices(config, arguments.values)))
    return _with_local_models(config, purpose)


@contextmanager
def _collecting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        problems.append(str(error))


def _usage_error(problems: list[str]) -> UsageError:
    if len(problems) == 1:
        return UsageError(problems[0])
    return UsageError(f"{len(problems)} problems with the flags:" + "".join(f"\n  - {line}" for line in problems))


def _prompt_files(arguments: Arguments) -> list[str]:
    files, last = arguments.repeated.get("prompt_data", []), arguments.values.get("prompt_data")
    return files if files[-1:] == [last] else [last] if last else []  # a YAML file may have overridden the flag


def _architecture(arguments: Arguments) -> Architecture:
    name = arguments.values.get("hf_checkpoint")
    if name is None:
        raise UsageError("--hf-checkpoint is required")
    folder = hub.local_folder(name, "--hf-checkpoint", hub.CONFIG_FILES)
    try:
        architecture = read_architecture(folder)
    except UsageError as error:
        raise UsageError(f"--hf-checkpoint: {error}") from None
    override = Override.among(passthrough_tokens(arguments.passed, SERVER_PREFIX))
    if override.rope or override.others:
        architecture = read_architecture(folder, override)
    if asks_for_images(arguments.values):
        architecture = architecture.with_tower()
    return with_mtp(architecture) if arguments.values.get("mtp_num_layers") and architecture.mtp_layer else architecture


def _device(arguments: Arguments, purpose: Purpose) -> Literal["cuda", "cpu"]:
    if purpose == "plan":
        return "cuda"
    device = arguments.values.get("device", "auto")
    return detect_device() if device == "auto" else device


def _assemble(
    arguments: Arguments, device: Literal["cuda", "cpu"], architecture: Architecture | None, asynchronous: bool
) -> Config:
    fp8 = engines_use_fp8(passthrough_tokens(arguments.passed, SERVER_PREFIX), architecture)
    values = with_defaults(arguments.values, device, architecture, asynchronous, fp8)
    sections = {
        name: section(**{item.key: values[item.key] for item in flags_of(section)})
        for name, section in SECTIONS.items()
    }
    sections["engine"] = replace(
        sections["engine"],
        server_args=passthrough_tokens(arguments.passed, SERVER_PREFIX),
        router_args=passthrough_tokens(arguments.passed, ROUTER_PREFIX),
    )
    return Config(
        **sections,
        device=device,
        known_architecture=architecture,
        custom=arguments.custom,
        given=frozenset(arguments.values),
    )


def _with_local_models(config: Config, purpose: Purpose) -> Config:
    """Comes last, so that no weights are downloaded for a job that cannot start."""
    checkpoint = config.checkpoint
    files = {"train": hub.ALL_FILES, "plan": hub.CONFIG_FILES, "data": hub.TOKENIZER_FILES}[purpose]
    if checkpoint.hf_checkpoint is not None:
        checkpoint = replace(checkpoint, hf_dir=hub.local_folder(checkpoint.hf_checkpoint, "--hf-checkpoint", files))
    if checkpoint.ref_load is not None and purpose == "train":
        checkpoint = replace(checkpoint, ref_dir=hub.local_folder(checkpoint.ref_load, "--ref-load", files))
    if (teacher := config.distillation.opd_teacher_load) and purpose == "train":
        teacher_dir = hub.local_folder(teacher, "--opd-teacher-load", files)
        config = replace(config, distillation=replace(config.distillation, teacher_dir=teacher_dir))
    return replace(with_frozen_weights(config) if purpose == "train" else config, checkpoint=checkpoint)
