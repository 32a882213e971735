"""Rollout functions that generate nothing, for measuring and debugging the rest of a job with its engines up."""

import logging
import time
from argparse import Namespace
from typing import Any, NoReturn

from slimecp.errors import UsageError
from slimecp.generation.dumps import dump_path, load_samples
from slimecp.generation.rollout_function import RolloutFnEvalOutput, RolloutFnTrainOutput
from slimecp.hooks.args import complete_args
from slimecp.sample import SampleStatus

logger = logging.getLogger(__name__)


def replay_forged(
    args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    args = complete_args(args)
    template = args.load_forge_rollout_data
    if not template:
        raise UsageError("slime.rollout.forge_load.generate_rollout needs --load-forge-rollout-data")
    path = dump_path(template, rollout_id, evaluation)
    if evaluation:
        samples = load_samples(path) if "{rollout_id}" in template and path.exists() else []
        key = args.eval_reward_key or args.reward_key
        rewards = [
            (each.reward[key] if key and isinstance(each.reward, dict) else each.reward) or 0.0 for each in samples
        ]
        truncated = [each.status is SampleStatus.TRUNCATED for each in samples]
        result = {"rewards": rewards, "truncated": truncated, "samples": samples}
        return RolloutFnEvalOutput({"forge_eval": result} if samples else {})
    path = path if path.exists() else dump_path(template, 0)
    if not path.exists():
        raise UsageError(f"--load-forge-rollout-data: {path} does not exist")
    return RolloutFnTrainOutput(load_samples(path))


def sleep(args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False) -> NoReturn:
    """Never returns, so that the engines can be profiled or queried."""
    while True:
        logger.info("The rollout function sleeps; stop the job to end it")
        time.sleep(3600)
