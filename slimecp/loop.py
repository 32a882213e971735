"""The whole algorithm: generate, train, save, sync the weights, evaluate."""

import logging
from concurrent.futures import Future
from contextlib import closing
from functools import partial

from slimecp.cluster import Job, start_job
from slimecp.config import Config
from slimecp.engine.threads import in_background
from slimecp.memory.plan import log_plan_summary
from slimecp.models.tables import weight_table
from slimecp.packing import pack_rollout, pack_validation
from slimecp.plugins import RolloutResult, Rollouts
from slimecp.recovery import Saves, is_due, stop_deferred
from slimecp.tracking import Tracker
from slimecp.tracking.progress import Progress
from slimecp.weights.check import check_optimizer_state, check_source
from slimecp.weights.start import StartPoint, find_start

logger = logging.getLogger(__name__)


def run(config: Config, asynchronous: bool = False) -> None:
    """With `asynchronous`, each rollout is generated while the one before it trains."""
    start = find_start(config)
    for source in {start.actor, start.reference or start.actor}:
        check_source(source, config.architecture, weight_table(config.architecture))
    check_optimizer_state(config, start)
    for notice in start.notices:
        logger.info(notice)
    with closing(Rollouts(config)) as rollouts:
        config = config.with_dataset_size(rollouts.dataset_size)
        rollouts.load(start.data_rollout_id)
        log_plan_summary(config)
        with Tracker(config) as tracker, start_job(config) as job:
            rollouts.connect(job.engines)
            progress = Progress(config, tracker, asynchronous)
            saves = Saves(config, job, rollouts, progress)
            loop = _Loop(config, rollouts, job, progress, saves, asynchronous)
            with saves.before_failing():
                loop.run(start)


class _Loop:
    def __init__(
        self, config: Config, rollouts: Rollouts, job: Job, progress: Progress, saves: Saves, asynchronous: bool
    ) -> None:
        self._config, self._rollouts, self._job, self._progress, self._saves = config, rollouts, job, progress, saves
        self._asynchronous = asynchronous
        self._evaluation_owed: int | None = None  # the rollouts that the weights to evaluate have been trained on
        if config.eval.eval_interval and not (config.eval.skip_eval_before_train or asynchronous):
            self._evaluation_owed = 0

    def run(self, start: StartPoint) -> None:
        """Runs again, from the last checkpoint, after the trainer was restarted."""
        if self._job.engines:
            self._job.engines.weight_version = start.weight_version
        self._job.sync_weights()
        self._evaluate_if_owed(start.first_rollout_id)
        self._run_rollouts(range(start.first_rollout_id, self._config.rollout.num_rollout))
        self._saves.wait()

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
            if is_due(config, rollout_id, config.eval.eval_interval):
                self._evaluation_owed = rollout_id + 1
            with stop_deferred(), job.training_turn():
                self._train(rollout_id, rollout)
                self._saves.after_training(rollout_id)
            if (rollout_id + 1) % sync_interval == 0 or is_last:
                if upcoming:
                    upcoming.result()  # no sample may straddle a sync
                # Engines that outlive the job must not be left half updated.
                with stop_deferred(bool(config.cluster.rollout_external_engine_addrs)), timed("update_weights"):
                    job.sync_weights()
            self._progress.finish()
            self._evaluate_if_owed(rollout_id + 1)

    def _train(self, rollout_id: int, rollout: RolloutResult) -> None:
        with self._progress.timed("data_preprocess"):
            sequences = self._rollouts.to_sequences(rollout.samples)
            shares = pack_rollout(sequences, self._config)
        self._progress.generated(rollout.samples, sequences, rollout.metrics)
        if self._job.trainer:
            with self._progress.timed("train"):
                report = self._job.trainer.train(rollout_id, shares)
            self._progress.trained(report)

    def _evaluate_if_owed(self, rollouts_trained: int) -> None:
        if self._evaluation_owed != rollouts_trained:
            return
        rollout_id = max(rollouts_trained - 1, 0)
        metrics = dict(self._rollouts.evaluate(rollout_id))
        if (held_out := self._rollouts.validation_sequences()) and self._job.trainer:
            with self._job.training_turn():
                metrics |= self._job.trainer.validate(pack_validation(held_out, self._config))
            if self._config.cluster.offload_rollout:
                self._job.sync_weights()  # gives the engines their memory back
        self._progress.evaluated(rollout_id, metrics)
        self._evaluation_owed = None
