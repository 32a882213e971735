"""`slimecp train`, train.py and train_async.py."""

import logging
import os
from collections.abc import Sequence

from slimecp.config import parse_config
from slimecp.errors import UsageError
from slimecp.system.detach import detach

logger = logging.getLogger(__name__)


def main(argv: Sequence[str], asynchronous: bool = False) -> int:
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:  # `ray job submit` started it, and may stop it
        detach()
    config = parse_config(argv, asynchronous=asynchronous)
    asynchronous = asynchronous or config.rollout.fully_async
    if asynchronous and config.cluster.colocate:
        raise UsageError("train_async.py generates while it trains, so it cannot share GPUs: remove --colocate")
    if asynchronous and config.cluster.offload_rollout:
        raise UsageError(
            "train_async.py generates while it trains, so the engines must keep their memory: "
            "remove --offload and --offload-rollout"
        )
    for notice in config.notices:
        logger.info(notice)
    if not asynchronous and config.cluster.update_weights_interval != 1:
        logger.info("No effect (only train_async.py delays weight syncs): --update-weights-interval")

    from slimecp.loop import run  # slow to import, so a mistake in the flags is reported first

    run(config, asynchronous=asynchronous)
    return 0
