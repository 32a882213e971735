"""An estimate of a whole iteration: generating a batch, training on it, and syncing the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from slimecp.config import Config
from slimecp.config.sharing import may_share, worth_sharing
from slimecp.planner.budget import PER_WAITING_STAGE, least_micro_batches, packing_budget
from slimecp.planner.decoding import Decoder
from slimecp.planner.estimate import StagePlan
from slimecp.planner.flops import forward_flops
from slimecp.planner.generation import Generation, batch_generation, batches_in_flight, stream_generation
from slimecp.planner.hardware import Gpu
from slimecp.planner.lengths import Demand
from slimecp.planner.links import Links
from slimecp.planner.step_time import Clock, steps_per_rollout
from slimecp.planner.weight_sync import sync_seconds
from slimecp.planner.workload import Workload, implied_context


@dataclass(frozen=True)
class Iteration:
    """In seconds. Under streaming, generation and training overlap, and the whole is less than their sum."""

    seconds: float
    generation: float
    training: float
    sync: float  # with the trainer's way to the host and back
    running: float  # samples on an engine, as the mean over time

    @classmethod
    def of(cls, config: Config, generation: Generation, training: float, sync: float) -> "Iteration":
        seconds = generation.seconds + training
        if streams(config):
            batches = batches_in_flight(config) or math.inf
            seconds = max(generation.seconds, training, (generation.slowest_sample + training) / batches)
        return cls(seconds + sync, generation.seconds, training, sync, generation.running)


def streams(config: Config) -> bool:
    """With no staleness allowed, a stream takes turns with the trainer."""
    return config.rollout.fully_async and batches_in_flight(config) != 1


def generates(config: Config) -> bool:
    return config.cluster.engine_count > 0 and not (config.debug.debug_train_only or config.architecture.engine_problem)


def generation_of(config: Config, decoder: Decoder, demand: Demand) -> Generation | None:
    """None if an engine cannot hold one sample."""
    if not generates(config):
        return Generation(0, 0)
    if decoder.most_running < 1 or decoder.cache_tokens < implied_context(config).length:
        return None
    if streams(config):
        return stream_generation(config, decoder, demand)
    if config.rollout.fully_async:
        demand = replace(demand, started=demand.kept)
    return batch_generation(config, decoder, demand)


def training_clock(config: Config, gpu: Gpu, demand: Demand) -> Clock:
    return Clock(config, gpu, load=partial(_micro_batches, demand))


def training_seconds(config: Config, gpu: Gpu, demand: Demand, stages: Sequence[StagePlan]) -> float:
    if config.debug.debug_rollout_only:
        return 0.0
    step = training_clock(config, gpu, demand).step(config, implied_context(config).length, stages)
    return steps_per_rollout(config) * step.seconds


def estimate_iteration(
    config: Config, decoder: Decoder, demand: Demand, stages: Sequence[StagePlan]
) -> Iteration | None:
    """On the decoder's kind of GPU. None if an engine cannot hold one sample."""
    gpu, card, generation = decoder.gpu, decoder.card, generation_of(config, decoder, demand)
    if generation is None:
        return None
    sync = 0.0
    if generates(config) and not config.debug.debug_rollout_only:
        usage = stages[0].phases["weight_sync"]
        sync = sync_seconds(config, gpu, card - usage.total + usage.working)
        sync /= config.cluster.update_weights_interval if config.rollout.fully_async else 1
        if config.cluster.offload_train:
            on_card = (stage.phases["backward"] for stage in stages)
            sync += Links(config, gpu).host_seconds(2 * max(each.weights + each.optimizer for each in on_card))
    return Iteration.of(config, generation, training_seconds(config, gpu, demand, stages), sync)


def _micro_batches(demand: Demand, config: Config, context_len: int, samples: int) -> tuple[int, Workload]:
    """How many a replica makes of that many samples of the expected lengths, and their mean."""
    parallel, prompt, observed = config.parallel, demand.prompt, demand.lengths.observed
    keeps_all = config.rollout.fully_async or config.rollout.partial_rollout
    sampled, square = demand.moments if keeps_all else demand.moments_of_first_done
    response, before = sampled + observed, prompt + observed
    budget = packing_budget(config)

    together = int((budget - prompt) // response) if budget else parallel.micro_batch_size
    together = max(min(together, demand.group_size, samples), 1)
    saved = (together - 1) * forward_flops(config.architecture, int(prompt), 0)
    whole = together * forward_flops(config.architecture, int(prompt + response), int(response))
    spared = (1 - 1 / together) * (may_share(config) and worth_sharing(config, saved, whole))
    tokens = samples * (prompt + response - spared * prompt)
    pairs = samples * (square + 2 * before * sampled + before**2 - spared * prompt**2) / 2

    count = math.ceil(tokens / budget if budget else samples / parallel.micro_batch_size)
    if count < min(samples, PER_WAITING_STAGE * (parallel.pipeline_model_parallel_size - 1)):  # asking is slow
        count = max(count, least_micro_batches(config, int(tokens)))
    count = min(count, samples)
    each = math.ceil(tokens / count)
    return count, Workload(min(context_len, each), each, math.ceil(pairs / count))
