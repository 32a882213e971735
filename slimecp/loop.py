"""The whole algorithm: generate, train, save, sync the weights, evaluate."""

import logging
import signal
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial

from slimecp.cluster import Job, start_job
from slimecp.config import Config
from slimecp.engine.threads import in_background
from slimecp.errors import Terminated
from slimecp.memory.plan import log_plan_summary
from slimecp.models.tables import weight_table
from slimecp.packing import pack_rollout, pack_validation
from slimecp.plugins import RolloutResult, Rollouts
from slimecp.tracking import Tracker
from slimecp.tracking.progress import Progress
from slimecp.weights.check import check_source
from slimecp.weights.start import find_start

logger = logging.getLogger(__name__)


def run(config: Config, asynchronous: bool = False) -> None:
    """With `asynchronous`, each rollout is generated while the one before it trains."""
    start = find_start(config)
    for source in {start.actor, start.reference or start.actor}:
        check_source(source, config.architecture, weight_table(config.architecture))
    for notice in start.notices:
        logger.info(notice)
    with closing(Rollouts(config)) as rollouts:
        config = config.with_dataset_size(rollouts.dataset_size)
        rollouts.load(start.resumed.rollout_id if start.resumed else -1)
        log_plan_summary(config)
        with Tracker(config) as tracker, start_job(config) as job:
            rollouts.connect(job.engines)
            _Loop(config, rollouts, job, Progress(config, tracker, asynchronous), asynchronous).run(
                start.first_rollout_id
            )


class _Loop:
    def __init__(self, config: Config, rollouts: Rollouts, job: Job, progress: Progress, asynchronous: bool) -> None:
        self._config, self._rollouts, self._job, self._progress = config, rollouts, job, progress
        self._asynchronous = asynchronous
        self._unsaved: int | None = None  # the last rollout trained on, until it is saved

    def run(self, first: int) -> None:
        config = self._config
        self._job.sync_weights()
        if config.eval.eval_interval and first == 0 and not (config.eval.skip_eval_before_train or self._asynchronous):
            self._evaluate(0)
        try:
            self._run_rollouts(range(first, config.rollout.num_rollout))
        except Terminated:
            if self._unsaved is not None and config.checkpoint.save and config.checkpoint.save_interval:
                self._rollouts.close()
                with self._job.training_turn():
                    self._save(self._unsaved)
            self._wait_for_save()
            raise
        self._wait_for_save()

    def _run_rollouts(self, rollout_ids: range) -> None:
        config, job, timed = self._config, self._job, self._progress.timed
        sync_interval = config.cluster.update_weights_interval if self._asynchronous else 1
        upcoming: Future[RolloutResult] | None = None
        for rollout_id in rollout_ids:
            is_last = rollout_id == rollout_ids[-1]
            self._progress.start(rollout_id)
            rollout = upcoming.result() if upcoming else self._rollouts.generate(rollout_id)
            if self._asynchronous and not is_last:
                upcoming = in_background(partial(self._rollouts.generate, rollout_id + 1))
            with _termination_deferred(), job.training_turn():
                self._train(rollout_id, rollout)
                save_due = self._due(rollout_id, config.checkpoint.save_interval, is_last)
                if save_due and config.checkpoint.save:
                    self._save(rollout_id)
                if (save_due or is_last) and config.checkpoint.save_hf:
                    self._export(config.checkpoint.save_hf.format(rollout_id=rollout_id))
            if (rollout_id + 1) % sync_interval == 0:
                if upcoming:
                    upcoming.result()  # no sample may straddle a sync
                with _termination_deferred(), timed("update_weights"):
                    job.sync_weights()
            self._progress.finish()
            if self._due(rollout_id, config.eval.eval_interval):
                self._evaluate(rollout_id)

    def _train(self, rollout_id: int, rollout: RolloutResult) -> None:
        with self._progress.timed("data_preprocess"):
            sequences = self._rollouts.to_sequences(rollout.samples)
            shares = pack_rollout(sequences, self._config)
        self._progress.generated(rollout.samples, sequences, rollout.metrics)
        if self._job.trainer:
            with self._progress.timed("train"):
                report = self._job.trainer.train(rollout_id, shares)
            self._unsaved = rollout_id
            self._progress.trained(report)

    def _save(self, rollout_id: int) -> None:
        if self._job.trainer:
            with self._progress.timed("save_model"):
                self._rollouts.save(rollout_id)  # first, so that no committed checkpoint lacks its data position
                self._job.trainer.save(rollout_id)
            self._unsaved = None

    def _wait_for_save(self) -> None:
        if self._job.trainer:
            self._job.trainer.wait_for_save()

    def _export(self, folder: str) -> None:
        if self._job.trainer:
            with self._progress.timed("save_model"):
                self._job.trainer.save_hf(folder)
            logger.info("Exported the model to %s", folder)

    def _evaluate(self, rollout_id: int) -> None:
        metrics = dict(self._rollouts.evaluate(rollout_id))
        if (held_out := self._rollouts.validation_sequences()) and self._job.trainer:
            with self._job.training_turn():
                metrics |= self._job.trainer.validate(pack_validation(held_out, self._config))
            if self._config.cluster.offload_rollout:
                self._job.sync_weights()  # gives the engines their memory back
        self._progress.evaluated(rollout_id, metrics)

    def _due(self, rollout_id: int, interval: int | None, is_last: bool = False) -> bool:
        periods = (interval, self._config.rollout.num_rollout_per_epoch)
        return bool(interval) and (is_last or any(period and (rollout_id + 1) % period == 0 for period in periods))


@contextmanager
def _termination_deferred() -> Iterator[None]:
    """A SIGTERM waits until the block ends, so that the state saved for it is that of a whole rollout."""
    received = []

    def note(*_: object) -> None:
        received.append(signal.SIGTERM)
        logger.info("Stopping once the trainer has finished its current work")

    previous = signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
    if received:
        signal.raise_signal(signal.SIGTERM)
