"""Which parameters a job leaves as they are."""

from collections.abc import Iterator

from slimecp.blocks.model_table import weight_table
from slimecp.blocks.patterns import ParameterKey, matching_parameters
from slimecp.config.job import Config
from slimecp.errors import UsageError

_FREEZE, _ONLY_TRAIN = "--freeze-params-name-list", "--only-train-params-name-list"


def frozen_parameters(config: Config) -> frozenset[ParameterKey]:
    """Of the model's own weight table. They get no gradient, master copy or optimizer state."""
    freeze, only_train = config.optimizer.freeze_params_name_list, config.optimizer.only_train_params_name_list
    if freeze and only_train:
        raise UsageError(f"{_FREEZE} and {_ONLY_TRAIN} exclude each other")
    if config.lora.lora_rank:
        return frozenset((entry.layer, entry.parameter) for entry in weight_table(config.architecture))
    if not (patterns := freeze or only_train):
        return frozenset()
    table = weight_table(config.architecture)
    try:
        matched = frozenset(matching_parameters(config.architecture, table, patterns))
    except UsageError as error:
        raise UsageError(f"{_FREEZE if freeze else _ONLY_TRAIN}: {error}") from None
    others = frozenset((entry.layer, entry.parameter) for entry in table) - matched
    if freeze and not others:
        raise UsageError(f"{_FREEZE} {' '.join(freeze)} leaves nothing to train")
    return matched if freeze else others


def freezing_problems(config: Config) -> Iterator[str]:
    if config.known_architecture is not None and not config.lora.lora_rank:
        try:
            frozen_parameters(config)
        except UsageError as error:
            yield str(error)
