"""Which parameters a job leaves as they are."""

import functools
from collections.abc import Iterable, Iterator

from slimecp.blocks import Architecture
from slimecp.blocks.model_table import constant_parameters, draft_table, policy_table, weight_table
from slimecp.blocks.patterns import ParameterKey, matching_parameters
from slimecp.blocks.table import Entry
from slimecp.config.job import Config
from slimecp.errors import UsageError

_FREEZE, _ONLY_TRAIN = "--freeze-params-name-list", "--only-train-params-name-list"


def frozen_parameters(config: Config) -> frozenset[ParameterKey]:
    """Of the model's own weight table. They get no gradient, master copy or optimizer state."""
    frozen = _frozen_by_flags(config) | constant_parameters(config.architecture)
    draft = _keys(draft_table(config.architecture))
    if not config.mtp.enable_mtp_training:
        return frozen | draft if config.mtp.mtp_num_layers else frozen
    if draft and draft <= frozen:
        flag = _FREEZE if config.optimizer.freeze_params_name_list else _ONLY_TRAIN
        raise UsageError(f"--enable-mtp-training has nothing to train, as {flag} freezes the whole MTP head")
    return frozen


def _keys(table: Iterable[Entry]) -> frozenset[ParameterKey]:
    return frozenset((entry.layer, entry.parameter) for entry in table)


def _frozen_by_flags(config: Config) -> frozenset[ParameterKey]:
    freeze, only_train = config.optimizer.freeze_params_name_list, config.optimizer.only_train_params_name_list
    if freeze and only_train:
        raise UsageError(f"{_FREEZE} and {_ONLY_TRAIN} exclude each other")
    if config.lora.lora_rank:
        return _keys(policy_table(config.architecture))
    if not (patterns := freeze or only_train):
        return frozenset()
    return _frozen_by_patterns(config.architecture, tuple(patterns), bool(freeze))


@functools.cache  # the planner asks for each job that it tries, and a model may have 100,000 tensors
def _frozen_by_patterns(model: Architecture, patterns: tuple[str, ...], freeze: bool) -> frozenset[ParameterKey]:
    table = weight_table(model)
    try:
        matched = frozenset(matching_parameters(model, table, patterns))
    except UsageError as error:
        raise UsageError(f"{_FREEZE if freeze else _ONLY_TRAIN}: {error}") from None
    frozen = matched if freeze else _keys(table) - matched
    if _keys(entry for entry in table if not entry.constant) <= frozen:
        raise UsageError(f"{_FREEZE if freeze else _ONLY_TRAIN} {' '.join(patterns)} leaves nothing to train")
    return frozen


def freezing_problems(config: Config) -> Iterator[str]:
    if config.known_architecture is not None and not config.lora.lora_rank:
        try:
            frozen_parameters(config)
        except UsageError as error:
            yield str(error)
