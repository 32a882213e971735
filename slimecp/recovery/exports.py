"""The job's exports under --save-hf. Each notes how far its weights were trained, so that no older one replaces it."""

import logging
from pathlib import Path

from slimecp.cluster import Job
from slimecp.config import Config
from slimecp.errors import UsageError
from slimecp.weights.hf_folder import exported_rollouts
from slimecp.weights.start import StartPoint

logger = logging.getLogger(__name__)


def check_export_folder(config: Config, start: StartPoint) -> None:
    """Refuses a job whose final weights could not be exported."""
    last = config.rollout.num_rollout - 1
    if not config.checkpoint.save_hf or config.debug.debug_rollout_only or start.first_rollout_id > last:
        return
    folder, rollouts = _export_of(config, last)
    if (held := exported_rollouts(folder) or 0) > rollouts:
        raise UsageError(
            f"--save-hf {folder} holds a model that was trained on {held} rollouts, and this job would replace it by "
            f"one trained on {rollouts}; move it away, or export elsewhere"
        )


def export(job: Job, rollout_id: int) -> None:
    assert job.trainer
    folder, rollouts = _export_of(job.config, rollout_id)
    if (held := exported_rollouts(folder) or 0) > rollouts:  # the job was sent back, or restarted
        logger.info("Keeping the export in %s: it was trained on %d rollouts, not only %d", folder, held, rollouts)
        return
    job.trainer.save_hf(str(folder), rollouts=rollouts)
    logger.info("Exported the model to %s", folder)


def is_missing(config: Config, rollout_id: int) -> bool:
    """A model that does not say how far it was trained counts as that rollout's export."""
    folder, rollouts = _export_of(config, rollout_id)
    return not (folder / "config.json").exists() or (exported_rollouts(folder) or rollouts) < rollouts


def _export_of(config: Config, rollout_id: int) -> tuple[Path, int]:
    options = config.checkpoint
    return Path(str(options.save_hf).format(rollout_id=rollout_id)), options.earlier_rollouts + rollout_id + 1
