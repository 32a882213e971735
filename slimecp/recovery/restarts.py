"""Goes on after the trainer was lost: new ranks from the last checkpoint, the data rewound, the engines kept."""

import logging
from collections.abc import Callable
from dataclasses import replace

from slimecp.cluster import Job
from slimecp.config import Config
from slimecp.config.settings import changed_settings
from slimecp.errors import JobError
from slimecp.generation.rollouts import Rollouts
from slimecp.recovery.saves import Saves
from slimecp.tracking.progress import Progress
from slimecp.weights.checkpoint_folder import latest_folder
from slimecp.weights.start import StartPoint, find_start

logger = logging.getLogger(__name__)


class Restarts:
    def __init__(self, job: Job, rollouts: Rollouts, progress: Progress, saves: Saves) -> None:
        self._job, self._rollouts, self._progress, self._saves = job, rollouts, progress, saves
        self._checkpoint_at_launch = self._latest_checkpoint()
        progress.restart_counts = job.restart_counts

    def run(self, work: Callable[[StartPoint], None], start: StartPoint) -> None:
        """Calls `work` again after each loss, until it returns or --max-trainer-restarts are used up."""
        at_launch = start
        changes = changed_settings(self._job.config, start.continues.flags) if start.continues else []
        self._progress.launched(start.first_rollout_id, bool(start.continues), changes)
        while True:
            try:
                return work(start)
            except JobError:
                # Not by the error's type: a loss that is noticed during generation comes as a cancelled rollout.
                if not (self._job.trainer and self._job.trainer.lost):
                    raise
                cause = str(self._job.trainer.lost)
            start = self._restart(at_launch)
            self._progress.restarted(start.first_rollout_id, cause)

    def _restart(self, at_launch: StartPoint) -> StartPoint:
        self._job.end_lost_trainer()  # first, so that no rank commits a checkpoint after the look at the disk
        self._saves.forget()
        config = self._config_to_go_on_with(at_launch)
        start = find_start(config)
        for notice in start.notices:
            logger.info(notice)
        if start.resumed and start.resumed.adam_steps is None:
            logger.warning("The checkpoint was saved with --no-save-optim, so Adam's moments start afresh")
        self._rollouts.rewind(start.data_rollout_id, config.checkpoint.load)
        self._job.replace_trainer(config)
        return start

    def _config_to_go_on_with(self, at_launch: StartPoint) -> Config:
        """Until the job has a checkpoint of its own, it starts as it did at launch."""
        config, options = self._job.config, self._job.config.checkpoint
        if self._latest_checkpoint() != self._checkpoint_at_launch:
            options = replace(options, load=options.save, after_restart=True)
        elif at_launch.resumed:  # by name, since --load may be the folder of a run that has gone on since
            options = replace(options, load=str(at_launch.actor.folder))
        return replace(config, checkpoint=options)

    def _latest_checkpoint(self) -> object:
        """With its time, since a job that was sent back may save under a name that was there before."""
        folder = self._saves.folder and latest_folder(self._saves.folder)
        return folder and (folder, folder.stat().st_mtime_ns)
