"""Learning from a teacher's log-probs of the student's own samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from slimecp.config.flags import flag

_MODULES = ("slime.rollout.on_policy_distillation", "slimecp.generation.distillation")
TEACHER_REWARD = tuple(f"{module}.reward_func" for module in _MODULES)
TEACHER_POST_PROCESS = tuple(f"{module}.post_process_rewards" for module in _MODULES)
TASK_REWARD = "slimecp.generation.distillation.task_reward"


@dataclass(frozen=True)
class DistillationConfig:
    """On-policy distillation"""

    use_opd: bool = flag(False, "Subtract the reverse KL to a teacher from each token's advantage.")
    opd_type: Literal["sglang", "megatron"] | None = flag(
        None,
        "`megatron`: the trainer runs the teacher. `sglang`: samples bring its log-probs, from a server or a plugin.",
        needs="use_opd",
    )
    opd_kl_coef: float = flag(1.0, "Weight of that KL.", at_least=0, needs="use_opd")
    opd_teacher_load: str | None = flag(None, "Folder or hub name of the `megatron` teacher's weights.")
    opd_teacher_ckpt_step: int | None = flag(None, "Saved step of it to use.", at_least=0, needs="opd_teacher_load")
    opd_teacher_urls: tuple[str, ...] | None = flag(
        None,
        "Teacher servers as NAME=URL, chosen by a sample's `metadata['opd_teacher']`. Samples without one go to "
        "`default`, else to --rm-url.",
        secret=True,
        needs="use_opd",
    )

    teacher_dir: Path | None = None  # the local folder of --opd-teacher-load

    @property
    def trainer_runs_teacher(self) -> bool:
        return self.use_opd and self.opd_type == "megatron"
