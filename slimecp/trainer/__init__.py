"""One rank of the Megatron trainer. It needs an initialised process group, and nothing of Ray."""

import warnings

from slimecp.cpu import megatron

# Megatron announces each optional package that it does not find and each feature that it plans to change, and it
# calls collectives that torch has renamed. None of that is anything a user could act on.
warnings.filterwarnings("ignore", category=UserWarning, module=r"megatron\.")
warnings.filterwarnings("ignore", category=FutureWarning, message=r"`torch\.distributed\.\w+` is deprecated")
megatron.install()

from slimecp.trainer.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
