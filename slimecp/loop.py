"""The whole algorithm: generate, train, save, sync the weights, evaluate."""

import logging
from contextlib import ExitStack, closing, nullcontext

from slimecp.batch import Shares
from slimecp.cluster import Job, start_job
from slimecp.config import Config
from slimecp.generation.producer import Producer
from slimecp.generation.rollouts import Rollouts
from slimecp.generation.sources import RolloutResult
from slimecp.lora.check import check_stored_adapters
from slimecp.packing import pack_rollout, pack_validation
from slimecp.planner.plan import log_plan_summary
from slimecp.recovery import (
    Evaluations,
    FolderLock,
    Restarts,
    Saves,
    as_resumed,
    check_export_folder,
    from_own_checkpoint,
    is_due,
    log_changes,
    stop_deferred,
)
from slimecp.tracking import Tracker
from slimecp.tracking.progress import Progress
from slimecp.weights.check import check_start
from slimecp.weights.critic import check_critic_start
from slimecp.weights.start import StartPoint, find_start

logger = logging.getLogger(__name__)


def run(config: Config, asynchronous: bool = False) -> None:
    """With `asynchronous`, generation goes on during training: by one rollout, or under --fully-async in a stream."""
    asynchronous = asynchronous or config.rollout.fully_async
    critic_save = config.critic.critic_save if config.algorithm.use_critic else None
    with FolderLock({"--save": config.checkpoint.save, "--critic-save": critic_save}) as lock, ExitStack() as after_job:
        config, start = _checked_start(config)
        rollouts = after_job.enter_context(closing(Rollouts(config)))
        config = config.with_dataset_size(rollouts.dataset_size)
        log_changes(config, start)
        check_export_folder(config, start)
        rollouts.load(-1 if config.only_evaluates else start.data_rollout_id)
        log_plan_summary(config)
        with Tracker(config) as tracker, start_job(config) as job:
            rollouts.connect(job.engines, job.evaluators, job.model_routers)
            progress = Progress(config, tracker, asynchronous)
            saves = Saves(config, job, rollouts, progress, lock.announce_end)
            after_job.callback(saves.remove_unfinished)
            loop = _Loop(config, rollouts, job, progress, saves, asynchronous)
            with saves.before_failing():
                Restarts(job, rollouts, progress, saves).run(loop.run, start)


def _checked_start(config: Config) -> tuple[Config, StartPoint]:
    start = find_start(config := from_own_checkpoint(config))
    config = as_resumed(config, start)
    check_start(config, start)
    check_stored_adapters(config, start)
    for notice in [f"Evaluating the weights in {start.actor.folder}"] if config.only_evaluates else start.notices:
        logger.info(notice)
    if config.algorithm.use_critic:
        logger.info(check_critic_start(config, start))
    return config, start


class _Loop:
    def __init__(
        self, config: Config, rollouts: Rollouts, job: Job, progress: Progress, saves: Saves, asynchronous: bool
    ) -> None:
        self._config, self._rollouts, self._job, self._progress, self._saves = config, rollouts, job, progress, saves
        self._asynchronous, self._ends_early = asynchronous, False
        self._capacity: int | None = None  # of the trainer's cards, which the driver's node need not have
        self._evaluation_owed: int | None = None  # the rollouts that the weights to evaluate have been trained on
        self._evaluations = Evaluations(job, rollouts, progress, saves) if job.evaluators else None
        one_step_ahead = asynchronous and not config.rollout.fully_async  # as in slime, it starts with no evaluation
        if config.eval.eval_interval and not (config.eval.skip_eval_before_train or one_step_ahead):
            self._evaluation_owed = 0

    def run(self, start: StartPoint) -> None:
        """Runs again, from the last checkpoint, after the trainer was restarted."""
        if self._job.trainer:
            self._capacity = self._job.trainer.capacity()
        if self._job.engines:
            self._job.engines.weight_version = start.weight_version
        if self._config.only_evaluates:
            self._evaluation_owed = start.first_rollout_id
        self._saves.begin(start)
        with self._evaluations.running(start) if self._evaluations else nullcontext():
            self._run_rollouts(start)
            self._saves.finish()
            if self._evaluations and not self._ends_early:
                self._evaluations.finish()

    def _run_rollouts(self, start: StartPoint) -> None:
        if self._evaluations and self._evaluation_owed == start.first_rollout_id:
            with self._job.training_turn():
                self._evaluations.export(start.first_rollout_id)
        self._job.sync_weights()
        self._evaluate_if_owed(start.first_rollout_id)
        with Producer(self._rollouts, self._asynchronous) as producer:
            for rollout_id in range(start.first_rollout_id, self._config.rollout.num_rollout):
                self._progress.start(rollout_id)
                self._saves.before_rollout(rollout_id)
                self._train(rollout_id, self._pack(producer.take(rollout_id)))
                # A sync is what gives exported weights their version.
                if producer.is_sync_due(rollout_id) or (self._evaluations and self._evaluation_owed == rollout_id + 1):
                    self._sync_weights(rollout_id, producer)
                self._progress.finish()
                self._evaluate_if_owed(rollout_id + 1)
                if self._saves.time_is_up:
                    logger.info("Ending after this rollout, because of --exit-duration-in-mins")
                    self._ends_early = rollout_id + 1 < self._config.rollout.num_rollout
                    break

    def _pack(self, rollout: RolloutResult) -> Shares:
        """The samples, several times the size of what is packed, are freed on return."""
        with self._progress.timed("data_preprocess"):
            sequences = self._rollouts.to_sequences(rollout.samples)
            shares = pack_rollout(sequences, self._config, self._capacity)
        self._progress.generated(rollout.samples, sequences, rollout.metrics, rollout.dropped)
        self._progress.packed(shares)
        return shares

    def _train(self, rollout_id: int, shares: Shares) -> None:
        evaluations = None
        if is_due(self._config, rollout_id, self._config.eval.eval_interval):
            self._evaluation_owed, evaluations = rollout_id + 1, self._evaluations
        if evaluations:
            evaluations.make_room()
        with self._saves.training(rollout_id):
            with self._progress.timed("train"):
                self._update(rollout_id, shares)
            if evaluations:  # before the checkpoint, which would otherwise lose its score to a stop
                with self._progress.timed("save_model"):
                    evaluations.export(rollout_id + 1)

    def _update(self, rollout_id: int, shares: Shares) -> None:
        actor, critic = self._job.trainer, self._job.critic
        if actor and critic:
            if self._config.algorithm.kl_coef:  # the KL is part of the reward, and so of the critic's returns
                shares = actor.add_log_probs(shares)
            shares = critic.add_values(shares)
            self._progress.critic_trained(critic.train(rollout_id, shares))
            if rollout_id < self._config.critic.num_critic_only_steps:
                return
        if actor:
            self._progress.trained(actor.train(rollout_id, shares))

    def _sync_weights(self, rollout_id: int, producer: Producer) -> None:
        # Engines that outlive the job must not be left half updated.
        outlive = bool(self._config.cluster.rollout_external_engine_addrs)
        with producer.syncing(rollout_id) as pause, stop_deferred(outlive), self._progress.timed("update_weights"):
            self._job.sync_weights(pause)

    def _evaluate_if_owed(self, rollouts_trained: int) -> None:
        if self._evaluations:
            self._evaluation_owed = None
            self._evaluations.advance()
        if self._evaluation_owed != rollouts_trained:
            return
        rollout_id = max(rollouts_trained - 1, 0)
        with self._progress.timed("eval"):
            metrics = dict(self._rollouts.evaluate(rollout_id))
            if (held_out := self._rollouts.validation_sequences()) and self._job.trainer:
                with self._job.training_turn():
                    metrics |= self._job.trainer.validate(pack_validation(held_out, self._config, self._capacity))
                if self._config.cluster.offload_rollout:
                    self._job.sync_weights()  # gives the engines their memory back
        self._progress.evaluated(rollout_id, metrics)
        if rollouts_trained and not self._config.only_evaluates:
            self._saves.evaluated(rollout_id, metrics)
        self._evaluation_owed = None
