"""One rank of the Megatron trainer. It needs an initialised process group, and nothing of Ray."""

import warnings

from slimecp.cpu import megatron

with warnings.catch_warnings():
    # Megatron announces each optional package that it does not find; none of them is needed.
    warnings.simplefilter("ignore")
    megatron.install()
    from slimecp.trainer.trainer import Trainer

__all__ = ["Trainer"]
