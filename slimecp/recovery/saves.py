"""When a job saves: at its intervals, after its last rollout, and before it ends for any other reason."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from slimecp.cluster import Job
from slimecp.config import Config
from slimecp.errors import JobError, UsageError
from slimecp.generation.rollouts import Rollouts
from slimecp.recovery.signals import StopAtOnce, handling
from slimecp.tracking.progress import Progress
from slimecp.weights.checkpoint_folder import iteration_folder

logger = logging.getLogger(__name__)


def is_due(config: Config, rollout_id: int, interval: int | None) -> bool:
    """Whether what happens every `interval` rollouts follows this one. It also follows each epoch, and the last."""
    periods = (interval, config.rollout.num_rollout_per_epoch, config.rollout.num_rollout)
    return bool(interval) and any(period and (rollout_id + 1) % period == 0 for period in periods)


@dataclass(frozen=True)
class _Trained:
    rollout_id: int
    weight_version: int | None
    fingerprint: object  # tells later whether the trainer still holds just this


class Saves:
    def __init__(self, config: Config, job: Job, rollouts: Rollouts, progress: Progress) -> None:
        self._config, self._job, self._rollouts, self._progress = config, job, rollouts, progress
        options = config.checkpoint
        self.folder = Path(options.save) if options.save and options.save_interval and job.trainer else None
        self._unsaved: _Trained | None = None
        self._being_written: Path | None = None

    def after_training(self, rollout_id: int) -> None:
        """Saves and exports what is due. Call it within the trainer's turn."""
        options, trainer = self._config.checkpoint, self._job.trainer
        if trainer is None:
            return
        if self.folder:
            version = self._job.engines.weight_version if self._job.engines else None
            self._unsaved = _Trained(rollout_id, version, trainer.fingerprint())
        due = is_due(self._config, rollout_id, options.save_interval)
        # Before the save, because a job that resumes from it would not come back for the export.
        if options.save_hf and (due or rollout_id + 1 == self._config.rollout.num_rollout):
            export = options.save_hf.format(rollout_id=rollout_id)
            with self._progress.timed("save_model"):
                trainer.save_hf(export)
            logger.info("Exported the model to %s", export)
        if due:
            self._save()

    def wait(self) -> None:
        """Until a checkpoint that is written in the background is complete."""
        folder, self._being_written = self._being_written, None
        if folder and self._job.trainer:
            self._job.trainer.wait_for_save()
            logger.info("Saved %s", folder)

    def forget(self) -> None:
        """The trainer was replaced, and what it had not saved went with it."""
        self._unsaved = self._being_written = None

    @contextmanager
    def before_failing(self) -> Iterator[None]:
        """Whatever ends the block early, what was trained is saved first if the trainer still holds it."""
        try:
            yield
        except StopAtOnce:
            raise
        except BaseException:
            with handling(signal.SIGTERM, lambda *_: None):
                try:
                    self._save_what_is_left()
                except (JobError, UsageError) as error:  # the first error is the one to end with
                    logger.error("Could not save before ending: %s", error)
            raise

    def _save_what_is_left(self) -> None:
        job = self._job
        if not (job.trainer and (self._unsaved or self._being_written)):
            return
        self._rollouts.close()
        if job.engines:
            job.engines.stop()  # frees their memory whatever state they are in, and none is restarted meanwhile
        if not job.trainer.is_healthy():
            raise JobError("a trainer rank is dead or stuck")
        self.wait()
        if self._unsaved:
            if self._unsaved.fingerprint != job.trainer.fingerprint():
                raise JobError("the trainer stopped in the middle of a rollout")
            logger.info("Saving before the job ends")
            with replace(job, engines=None).training_turn():
                self._save()
                self.wait()

    def _save(self) -> None:
        trained, self._unsaved = self._unsaved, None
        if trained is None or self.folder is None or self._job.trainer is None:
            return
        folder, started = iteration_folder(self.folder, trained.rollout_id), time.monotonic()
        with self._progress.timed("save_model"):
            self.wait()
            self._rollouts.save(trained.rollout_id)  # first, so that no committed checkpoint lacks its data position
            self._job.trainer.save(trained.rollout_id, trained.weight_version)
        if self._config.checkpoint.async_save:
            self._being_written = folder
            logger.info("Writing %s in the background", folder)
        else:
            logger.info("Saved %s in %.1f s", folder, time.monotonic() - started)
