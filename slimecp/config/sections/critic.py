"""The second model that PPO trains."""

from dataclasses import dataclass, field
from typing import Any

from slimecp.config.flags import flag


@dataclass(frozen=True)
class CriticConfig:
    """Critic

    `--advantage-estimator ppo` trains a critic on the actor's GPUs, in the actor's layout.
    """

    critic_lr: float | None = flag(None, "The critic's peak learning rate.", derived="--lr", at_least=0)
    critic_lr_warmup_iters: int | None = flag(None, "Its steps of warm-up.", derived="--lr-warmup-iters", at_least=0)
    critic_load: str | None = flag(
        None,
        "Its first weights: a critic's checkpoints, or a policy's.",
        derived="the critic saved with --load, else the actor's first weights",
        path=True,
    )
    critic_save: str | None = flag(None, "Folder for its checkpoints.", derived="<save>_critic", path=True)
    num_critic_only_steps: int = flag(0, "Rollouts at the start in which only the critic trains.", at_least=0)
    init_method_std: float = flag(0.02, "Deviation of a new value head's weights.", at_least=0)
    megatron_config_path: str | None = flag(None, "YAML with overrides for the roles actor and critic.", path=True)

    overrides: dict[str, Any] = field(default_factory=dict)  # its values of the settings that the roles need not share
    stays_on_device: bool = False  # --no-offload-train was given
    actor: Any = field(default=None, repr=False)  # in the critic's own `Config`, the job's


def default_critic_folder(actor_folder: object) -> str:
    return f"{actor_folder}_critic"
