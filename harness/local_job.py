"""Runs a command line through the real loop and a real trainer of one rank, in a forked process and without Ray."""

import contextlib
import functools
import io
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from harness.ranks import run_ranks
from harness.scripted_engine import ScriptedEngine
from slimecp import loop
from slimecp.cli import run_command, train
from slimecp.cluster import Job, trainer_group
from slimecp.config.engine_groups import evaluation_group
from slimecp.data.tokenizer import checkpoint_tokenizer
from slimecp.errors import TrainerLost
from slimecp.generation import rollouts
from slimecp.generation.samples import rewards
from slimecp.graders.math import checker
from slimecp.plugins.trainer_hooks import load_trainer_hooks
from slimecp.system import event_loop
from slimecp.trainer import Trainer
from slimecp.trainer.actor_critic import ActorWithCritic


class LocalRank:
    """In place of `Ranks`. A hook that raises `TrainerLost` stands for the rank's death."""

    def __init__(self, kind, config, placement):
        self.lost, self._config = None, config

    def build(self):
        kind = ActorWithCritic if self._config.algorithm.use_critic else Trainer
        self._trainer = kind(self._config, load_trainer_hooks(self._config))

    def run(self, work):
        try:
            if self.lost:
                raise self.lost
            return [work(self._trainer)]
        except TrainerLost as error:
            self.lost = error
            raise

    def are_idle(self):
        return True

    def end(self):
        pass


class LocalTrainer(trainer_group.TrainerGroup):
    def start(self):
        self._ranks.build()
        self._data_parallel_ranks = [0]

    def train(self, rollout_id, shares):
        return self.on_shares(shares, lambda trainer, steps: trainer.train(rollout_id, steps))[0]

    def on_shares(self, shares, work):
        return self._ranks.run(lambda trainer: work(trainer, shares[0]))

    def is_healthy(self):
        return not self.lost

    def _on_trainers(self, work, may_stand_still=0):
        return self._ranks.run(work)


class LocalEngines(ScriptedEngine):
    """With the trainer's side of `EngineFleet` too. A sync gathers the weights, and drops them."""

    weight_version = 0

    def __init__(self, config, trainer, script):
        super().__init__(checkpoint_tokenizer(str(config.model_dir), False))
        self._trainer, self.script = trainer, script or self.script
        self.stop = self.release_memory = self.forget_trainer = lambda: None

    def sync_weights(self, pause):
        self._trainer._on_trainers(lambda trainer: len(list(trainer.named_weights())))
        self.weight_version += 1

    def restart_counts(self):
        return {}


class LocalEvaluators(LocalEngines):
    def load(self, folder, version):
        self.folder, self.weight_version = folder, version


@contextlib.contextmanager
def _start_job(config, script):
    trainer = LocalTrainer(config, None)
    trainer.start()
    if config.cluster.offload_train:
        trainer.offload()
    engines = None if config.debug.debug_train_only else LocalEngines(config, trainer, script)
    yield Job(config, engines, trainer, LocalEvaluators(config, None, script) if evaluation_group(config) else None)


def run_locally(flags, *more, status=0, asynchronous=False, script=None):
    """Returns what the job logged. Without --debug-train-only, a `ScriptedEngine` answers from `script`."""

    def work():
        sys.stderr, sys.dont_write_bytecode = io.StringIO(), True
        logging.getLogger().handlers.clear()
        words = [*flags.split(), *map(str, more)]
        with (
            mock.patch.object(loop, "start_job", functools.partial(_start_job, script=script)),
            mock.patch.object(trainer_group, "Ranks", LocalRank),
            mock.patch.object(rollouts, "plugin_attributes", lambda config: {}),  # it would import SGLang
            mock.patch.object(rewards, "_grading_threads", ThreadPoolExecutor(1)),  # the parent's are gone
        ):
            return run_command(lambda: train.main(words, asynchronous)), sys.stderr.getvalue()

    event_loop.shut_down()  # its thread would not survive the fork
    checker.stop_workers()
    ((found, output),) = run_ranks(1, work)
    print(output)
    assert found == status
    return output
