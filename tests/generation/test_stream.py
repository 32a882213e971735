"""The stream of groups, in simulated jobs where chance decides every order, failure, verdict and crash."""

import asyncio
import math
import os
import random
import sys
from argparse import Namespace
from collections import Counter

import pytest

from slimecp.generation.groups.pacing import Pace
from slimecp.generation.groups.stream import GroupStream
from slimecp.generation.samples.sampler import Sampler
from slimecp.hooks.args import complete_args
from slimecp.sample import Sample, SampleError, SampleStatus

ROLLOUTS = 14


async def generate(args, sample, params):
    return await args.simulation.generate(sample)


def keep(args, group):
    return args.simulation.keep(group)


class Simulation:
    """Time is counted in turns of the event loop, so a seed fixes the whole run."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        groups, self.size = chance.randint(1, 4), chance.randint(1, 3)
        self.pace = Pace(
            groups, chance.choice([0, 1, 2, 4, None]), chance.choice([1, 1, 3]), chance.choice([math.inf, ROLLOUTS - 1])
        )
        self.running_groups = chance.randint(1, 12)
        self.args = complete_args(
            Namespace(
                simulation=self,
                custom_generate_function_path=f"{__name__}.generate",
                dynamic_sampling_filter_path=f"{__name__}.keep",
                rollout_batch_size=groups,
                over_sampling_batch_size=groups + 1,
                n_samples_per_prompt=self.size,
                max_sampling_rounds=1000,
                max_failed_group_share=1,
                max_weight_staleness=self.pace.max_staleness,
                update_weights_interval=self.pace.sync_interval,
                num_rollout=ROLLOUTS,
                num_epoch=None if self.pace.last_rollout == math.inf else 1,
                async_max_concurrent_samples=self.running_groups * self.size,
                async_data_buffer_capacity_factor=chance.randint(0, 12) / groups,
                rollout_submission_granularity="sample" if chance.random() < 0.5 else "group",
            )
        )
        self.served = self.version = self.running = 0
        self.trained, self.rejected = [], set()  # of the history that has not been rolled back
        self.aborts = Counter()
        self.staleness = []

    @property
    def weight_version(self):
        return self.version

    def fetch(self, count):
        first, self.served = self.served, self.served + count
        members = range(self.size)
        return [
            [Sample(group, group * self.size + member) for member in members] for group in range(first, self.served)
        ]

    async def pass_time(self, turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    async def generate(self, sample):
        assert not sample.weight_versions  # it is always a fresh copy
        self.running += 1
        assert self.running <= self.running_groups * self.size
        try:
            for _ in range(3):
                sample.weight_versions.append(str(self.version))
                await self.pass_time(self.random.choice([0, 1, 2, 3, 5, 8] * 4 + [150]))
        finally:
            self.running -= 1
        luck = self.random.random()
        if luck < 0.03:
            self.rejected.add(sample.group_index)
            raise SampleError("generator", sample, "bad luck")
        if luck < 0.08 and self.aborts[sample.group_index] < 3:
            self.aborts[sample.group_index] += 1
            sample.status = SampleStatus.ABORTED
        else:
            sample.status, sample.tokens, sample.reward = SampleStatus.COMPLETED, [1], 0
        return sample

    def keep(self, group):
        if not (is_kept := self.random.random() < 0.75):
            self.rejected.add(group[0].group_index)
        return is_kept

    def open(self, untrained):
        sampler = Sampler(self.args)
        sampler.engines = self
        stream = GroupStream(self.args, sampler, self.fetch)
        stream.give_back(untrained)
        return stream

    def save(self, stream, rollout_id):
        """Each prompt that was served is trained, rejected or owed, and never both trained and owed."""
        untrained = stream.untrained(rollout_id)
        counts = Counter(self.trained + [group[0].group_index for group in untrained])
        assert set(counts.values()) <= {1}
        assert counts.keys() | self.rejected == set(range(self.served))
        return rollout_id + 1, self.served, untrained, list(self.trained), self.rejected - counts.keys()

    async def run(self):
        checkpoint = 0, 0, [], [], set()
        while checkpoint[0] < ROLLOUTS:
            first, self.served, untrained, trained, rejected = checkpoint
            self.trained, self.rejected, self.version = list(trained), set(rejected), self.pace.version(first)
            stream = self.open(untrained)
            for rollout_id in range(first, ROLLOUTS):
                batch, metrics = await stream.take(rollout_id)
                if self.random.random() < 0.08:  # the job fails, and saves the rollout before this one or does not
                    stream.stop()
                    if rollout_id > first and self.random.random() < 0.5:
                        checkpoint = self.save(stream, rollout_id - 1)
                    break
                self.train(batch.kept, metrics)
                await self.pass_time(self.random.randint(0, 20))
                if rollout_id + 1 == ROLLOUTS or self.random.random() < 0.4:
                    checkpoint = self.save(stream, rollout_id)
                if (rollout_id + 1) % self.pace.sync_interval == 0:
                    self.version += 1
                    await self.pass_time(self.random.randint(0, 3))
                    stream.weights_updated(rollout_id + 1)
                with stream.holding():
                    served = self.served
                    await self.pass_time(self.random.choice([1, 1, 30]))
                    assert self.served == served
            stream.stop()
            await self.pass_time(10)
            assert self.running == 0
        return checkpoint

    def train(self, groups, metrics):
        assert [len(group) for group in groups] == [self.size] * self.pace.batch_groups
        samples = [sample for group in groups for sample in group]
        assert {sample.status for sample in samples} == {SampleStatus.COMPLETED}
        staleness = self.version - min(int(version) for sample in samples for version in sample.weight_versions)
        assert metrics["rollout/fully_async/max_staleness"] == staleness
        assert metrics["rollout/fully_async/stale_groups_filtered"] == 0
        self.staleness.append(staleness)
        self.trained += [group[0].group_index for group in groups]


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 150, 50)], ids=str)
def test_no_prompt_is_lost_or_trained_twice_and_the_bound_holds(seeds, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a plugin changes both
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    reached = set()
    for seed in seeds:
        simulation = Simulation(seed)
        _, _, untrained, trained, _ = asyncio.run(simulation.run())
        pace = simulation.pace
        assert len(trained) == ROLLOUTS * pace.batch_groups, seed
        assert pace.last_rollout == math.inf or not untrained, seed
        if pace.max_staleness is not None:
            assert max(simulation.staleness) <= pace.max_staleness, seed
            reached.add(max(simulation.staleness))
    assert reached >= {0, 1, 2, 4}  # so the bounds were used up, and not kept by never running ahead
