"""A trainer actor that needs no torch, and a driver that holds a job open until it is ended from outside."""

import os
import sys
import time

from slimecp.cluster import start_job, trainer_group
from slimecp.cluster.actors import TrainerActor
from slimecp.config import parse_config
from slimecp.errors import UsageError

TRAIN_ONLY = "--debug-train-only --rollout-function-path never.loaded"


class LightTrainer:
    def __init__(self, rank):
        self.rank = rank

    def train(self, rollout_id, steps):
        self.steps = steps
        return f"rank {self.rank} trained on rollout {rollout_id}"

    def last_steps(self):
        return self.steps

    def validate(self, steps):
        return {"rank": self.rank, "steps": steps}

    def variable(self, name):
        return os.environ.get(name)

    def pid(self):
        return os.getpid()

    def directory(self):
        return os.getcwd()

    def plugin_value(self):
        return __import__("beside_the_driver").VALUE

    def node(self):
        return __import__("ray").get_runtime_context().get_node_id()

    def work_slowly(self, seconds):
        for _ in range(5 * seconds):
            time.sleep(0.1)
            time.sleep(0.1)

    def hang(self):
        time.sleep(600)

    def fail_on_rank_one(self, how):
        if self.rank != 1:
            time.sleep(600)  # as in a collective that rank 1 never joins
        if how == "usage":
            raise UsageError("--some-flag is wrong")
        if how == "peer":
            raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
        if how == "exit":
            os._exit(1)
        raise ZeroDivisionError("a bug")


class LightActor(TrainerActor):
    def open_store(self):
        return 0

    def build(self, master, port):
        self._trainer = LightTrainer(self._rank)
        return self._rank // self._config.parallel.context_parallel_size


if __name__ == "__main__":
    trainer_group.TrainerActor = LightActor
    with start_job(parse_config(sys.argv[1:])):
        print("started", flush=True)
        time.sleep(600)
