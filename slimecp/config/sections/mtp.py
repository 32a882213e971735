"""Whether the trainer holds the model's MTP head, and trains it."""

from dataclasses import dataclass

from slimecp.config.flags import flag


@dataclass(frozen=True)
class MtpConfig:
    """The MTP head"""

    mtp_num_layers: int | None = flag(
        None, "With 1, the checkpoint's MTP head is loaded, saved and sent to the engines.", at_least=0, at_most=1
    )
    enable_mtp_training: bool = flag(False, "Train that head beside the policy, which it never changes.")
    mtp_loss_scaling_factor: float = flag(
        0.2, "Scales the head's gradient, before it is clipped.", at_least=0, needs="enable_mtp_training"
    )
