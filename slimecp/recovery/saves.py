"""When a job saves: at its intervals, by the clock, after its last rollout, and before it ends for any other reason."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slimecp.cluster import Job
from slimecp.config import Config
from slimecp.errors import JobError, NotFinite, UsageError
from slimecp.generation.rollouts import Rollouts
from slimecp.recovery import exports
from slimecp.recovery.best import BestCheckpoints
from slimecp.recovery.signals import StopAtOnce, stop_deferred
from slimecp.system.stop_signals import STOP_SIGNALS, handling
from slimecp.tracking.progress import Progress
from slimecp.weights.checkpoint_folder import Kind, iteration_folder, remove_data_state, remove_partial_folders
from slimecp.weights.start import StartPoint

logger = logging.getLogger(__name__)

REQUEST_FILE = "save_now"  # a user makes it in the --save folder
_STARTED = time.monotonic()


def is_due(config: Config, rollout_id: int, interval: int | None) -> bool:
    """Whether what happens every `interval` rollouts follows this one. It also follows each epoch, and the last."""
    periods = (interval, config.rollout.num_rollout_per_epoch, config.rollout.num_rollout)
    return bool(interval) and any(period and (rollout_id + 1) % period == 0 for period in periods)


@dataclass(frozen=True)
class _Trained:
    rollout_id: int
    weight_version: int | None
    fingerprint: object  # tells later whether the trainer still holds just this
    kind: Kind = "regular"


class _SafetyClock:
    """Tells when waiting for a later rollout would put more than `minutes` of work at risk."""

    def __init__(self, minutes: float) -> None:
        self._seconds = 60 * minutes
        self._rollout_seconds = 0.0
        self.reset()

    def reset(self) -> None:
        self._saved_at = self._trained_at = time.monotonic()

    def trained(self) -> None:
        now = time.monotonic()
        self._rollout_seconds, self._trained_at = now - self._trained_at, now

    def runs_out_within(self, rollouts: int) -> bool:
        return 0 < self._seconds < self._trained_at - self._saved_at + rollouts * self._rollout_seconds


class Saves:
    def __init__(
        self, config: Config, job: Job, rollouts: Rollouts, progress: Progress, on_ending: Callable[[], None]
    ) -> None:
        self._config, self._job, self._rollouts, self._progress = config, job, rollouts, progress
        self._on_ending = on_ending
        self.folder = config.checkpoint_folder
        self._clock = _SafetyClock(config.checkpoint.safety_save_minutes)
        self._unsaved: _Trained | None = None
        self._saved_fingerprint: object = None
        self._being_written: _Trained | None = None
        self._unconfirmed: set[int] = set()  # rollouts whose saves were begun, and may not have been completed
        self._planned: int | None = None  # the rollout that a safety checkpoint will follow
        self._checkpoint_bytes = 0
        self._lacks_room = self.time_is_up = False
        self._best = (
            BestCheckpoints(config, self.folder) if self.folder and config.checkpoint.keep_best_checkpoints else None
        )

    def begin(self, start: StartPoint) -> None:
        """With each new trainer, before its first weight sync."""
        trainer, last = self._job.trainer, start.first_rollout_id - 1
        if trainer and self.folder:
            self._saved_fingerprint, self._checkpoint_bytes = trainer.fingerprint(), trainer.checkpoint_bytes()
            self._check_room()
        # An export follows its checkpoint, so the job may have ended between the two.
        resumes = start.continues and start.continues.rollout_id == last < self._config.rollout.num_rollout
        if trainer and resumes and self._is_export_due(last) and exports.is_missing(self._config, last):
            with self._job.training_turn():
                exports.export(self._job, last)
        self._clock.reset()

    def before_rollout(self, rollout_id: int) -> None:
        """A data source that runs ahead of training has to know of a checkpoint this early."""
        if self.folder and (self._clock.runs_out_within(2) or self._is_rated(rollout_id)):
            self._planned = rollout_id
            self._rollouts.expect_save(rollout_id)

    @contextmanager
    def training(self, rollout_id: int) -> Iterator[None]:
        """The trainer's turn, which a request to stop waits for, and which ends with what is to be saved."""
        has_output = bool(self.folder or self._config.checkpoint.save_hf)
        with stop_deferred(has_output, self._on_ending), self._job.training_turn():
            try:
                yield
            except NotFinite:
                self._note_trained(rollout_id, "rescue")
                raise
            if self._job.trainer:
                self._after_training(rollout_id)

    def wait(self) -> None:
        """Until a checkpoint that is written in the background is complete."""
        trained, self._being_written = self._being_written, None
        if not (trained and self.folder and self._job.trainer):
            return
        self._job.trainer.wait_for_save()
        if (folder := iteration_folder(self.folder, trained.rollout_id)).exists():
            self._unconfirmed.discard(trained.rollout_id)
            logger.info("Saved %s", folder)
        else:  # a training step has reported the failure. It is worth another try
            self._unsaved = self._unsaved or trained

    def awaiting_score(self, rollout_id: int) -> None:
        """For an evaluation that ends only after later checkpoints have been saved."""
        if self._best:
            self.wait()
            self._best.hold(rollout_id)

    def evaluated(self, rollout_id: int, metrics: Mapping[str, Any]) -> None:
        if self._best:
            self.wait()
            self._best.scored(rollout_id, metrics)

    def finish(self) -> None:
        """After the last rollout."""
        with stop_deferred(on_request=self._on_ending):
            self.wait()

    def forget(self) -> None:
        """The trainer was replaced, and what it had not saved went with it."""
        self._unsaved = self._being_written = self._planned = None

    @contextmanager
    def before_failing(self) -> Iterator[None]:
        """Whatever ends the block early, what was trained is saved first if the trainer still holds it."""
        try:
            yield
        except StopAtOnce:
            raise
        except BaseException:
            with handling(STOP_SIGNALS, lambda *_: None):
                self._on_ending()
                try:
                    self._save_what_is_left()
                except (JobError, UsageError) as error:  # the first error is the one to end with
                    logger.error("Could not save before ending: %s", error)
            raise

    def remove_unfinished(self) -> None:
        """Call it once the trainer's ranks are gone: until then, one may still write there."""
        if self.folder is None:
            return
        with suppress(OSError):  # the next save tries again
            remove_partial_folders(self.folder)
            if self._config.algorithm.use_critic:
                remove_partial_folders(Path(str(self._config.critic.critic_save)), actor_root=self.folder)
            for rollout_id in self._unconfirmed:
                if not iteration_folder(self.folder, rollout_id).exists():
                    remove_data_state(self.folder, rollout_id)

    def _after_training(self, rollout_id: int) -> None:
        self._clock.trained()
        minutes = self._config.checkpoint.exit_duration_in_mins or math.inf
        self.time_is_up = time.monotonic() - _STARTED > 60 * minutes
        is_regular = self._take_request() or self._is_regular(rollout_id)
        is_safety = not is_regular and (
            self._planned == rollout_id or self._clock.runs_out_within(1) or self.time_is_up
        )
        self._note_trained(rollout_id, "safety" if is_safety else "regular")
        try:
            if is_regular or is_safety:
                self._save()
        except JobError:
            with suppress(JobError):  # the export may go to another disk, and is then all that is left
                self._export_if_due(rollout_id)
            raise
        self._export_if_due(rollout_id)
        self._check_room()

    def _take_request(self) -> bool:
        if not (self.folder and (self.folder / REQUEST_FILE).exists()):
            return False
        (self.folder / REQUEST_FILE).unlink(missing_ok=True)
        return True

    def _is_rated(self, rollout_id: int) -> bool:
        """Its score comes too late to decide whether to save it."""
        return bool(self._best) and is_due(self._config, rollout_id, self._config.eval.eval_interval)

    def _is_regular(self, rollout_id: int) -> bool:
        is_last = rollout_id + 1 == self._config.rollout.num_rollout
        return is_last or is_due(self._config, rollout_id, self._config.checkpoint.save_interval)

    def _is_export_due(self, rollout_id: int) -> bool:
        return bool(self._config.checkpoint.save_hf) and self._is_regular(rollout_id)

    def _export_if_due(self, rollout_id: int) -> None:
        if self._is_export_due(rollout_id):
            with self._progress.timed("save_model"):
                exports.export(self._job, rollout_id)

    def _note_trained(self, rollout_id: int, kind: Kind) -> None:
        if self.folder and self._job.trainer:
            version = self._job.engines.weight_version if self._job.engines else None
            self._unsaved = _Trained(rollout_id, version, self._job.trainer.fingerprint(), kind)
            if kind == "rescue" and self._unsaved.fingerprint == self._saved_fingerprint:
                self._unsaved = None

    def _check_room(self) -> None:
        """A new checkpoint is complete before an old one goes, so it needs all its room."""
        if self.folder is None or self._being_written:
            return
        free, lacked_room = shutil.disk_usage(self.folder).free, self._lacks_room
        self._lacks_room = free < self._checkpoint_bytes
        if self._lacks_room and not lacked_room:
            logger.warning(
                "The disk of %s will not hold the next checkpoint: that takes %.3g GiB, and %.3g GiB are free",
                *(self.folder, self._checkpoint_bytes / 2**30, free / 2**30),
            )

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
        trained = self._unsaved
        if trained is None or self.folder is None or self._job.trainer is None:
            return
        folder, started = iteration_folder(self.folder, trained.rollout_id), time.monotonic()
        with self._progress.timed("save_model"):
            self.wait()
            self._unsaved = None
            self._unconfirmed.add(trained.rollout_id)
            self._rollouts.save(trained.rollout_id)  # first, so that no committed checkpoint lacks its data position
            self._job.trainer.save(trained.rollout_id, trained.weight_version, trained.kind)
        self._saved_fingerprint = trained.fingerprint
        self._clock.reset()
        note = ", as a safety checkpoint that the next one replaces" if trained.kind == "safety" else ""
        if self._config.checkpoint.async_save:
            self._being_written = trained
            logger.info("Writing %s in the background%s", folder, note)
        else:
            self._unconfirmed.discard(trained.rollout_id)
            logger.info("Saved %s in %.1f s%s", folder, time.monotonic() - started, note)
