"""Engines beyond one group that generates: unlike groups, frozen models, and engines for evaluation."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from slimecp.blocks import Architecture
from slimecp.config.flags import flag

Role = Literal["policy", "frozen", "evaluation", "placeholder"]


@dataclass(frozen=True)
class EngineGroup:
    gpus: int
    gpus_per_engine: int
    is_placeholder: bool = False  # it only holds its GPUs
    overrides: dict[str, Any] = field(default_factory=dict)  # SGLang's options, by attribute name


@dataclass(frozen=True)
class ServedModel:
    name: str
    groups: tuple[EngineGroup, ...]
    # These are a frozen model's. SGLang serves more families than have an `Architecture`.
    path: str | None = None
    folder: Path | None = None
    architecture: Architecture | None = None


@dataclass(frozen=True)
class FleetsConfig:
    """More engines"""

    sglang_config: str | None = flag(
        None, "YAML file of the policy's groups of engines, and of frozen models to serve beside it.", path=True
    )
    eval_num_gpus: int = flag(
        0, "Further GPUs, whose engines evaluate while training goes on.", at_least=0, needs="eval_interval"
    )
    eval_num_gpus_per_engine: int | None = flag(
        None, "GPUs in one of those engines.", derived="as for the policy", at_least=1, needs="eval_num_gpus"
    )
    eval_max_in_flight: int = flag(
        2, "Unfinished evaluations at which training waits before it adds another.", at_least=1, needs="eval_num_gpus"
    )

    models: tuple[ServedModel, ...] = ()  # the policy comes first
    # In the config of one group: what its engines are for, and their name in messages.
    role: Role = "policy"
    name: str = ""

    @property
    def frozen(self) -> dict[str, ServedModel]:
        return {model.name: model for model in self.models[1:]}
