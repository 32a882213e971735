"""Runs the real `Trainer` as one rank of a job of any size, on tensors without data and a fake process group."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import slimecp.trainer  # makes Megatron importable without a GPU

# isort: split
from functools import partial

from megatron.core.pipeline_parallel import p2p_communication

from benchmarks import memory_baseline
from benchmarks.memory_device import META, CountingDevice
from harness.no_files import start_without_files
from harness.shards import lone_gatherer
from slimecp.batch import MicroBatch, TrainSequence, TrainStep
from slimecp.blocks.moe import ROUTING_IMBALANCE
from slimecp.config import Config
from slimecp.engine.sync.buckets import into_buckets
from slimecp.models import common, dispatch
from slimecp.models.build import build_model
from slimecp.ops import SequenceLayout
from slimecp.ops.attention.torch_kernels import TracedFlash
from slimecp.planner.estimate import GIB
from slimecp.planner.pieces import token_multiple
from slimecp.planner.plan import DEFAULT_CARD
from slimecp.planner.shapes import RankShape
from slimecp.planner.workload import Workload
from slimecp.plugins.trainer_hooks import load_trainer_hooks
from slimecp.trainer import heads, passes
from slimecp.trainer import trainer as trainer_module
from slimecp.trainer.meter import Meter
from slimecp.trainer.recomputation import Recomputation
from slimecp.weights import shards
from slimecp.weights.transforms import engine_transforms


@dataclass(frozen=True)
class PhaseTrace:
    resident: int  # bytes alive when the phase starts
    peak: int
    largest: int  # the largest single allocation
    flops: int = 0  # of matrix products and attention, for each micro-batch


@dataclass(frozen=True)
class LayerTrace:
    saved: int  # bytes that forward leaves allocated, its output included
    exchanged: int  # bytes that this rank puts into collectives, forward and backward


def trace_stage(
    config: Config, work: Workload, stage: int, baseline: bool = False, batch: MicroBatch | None = None
) -> dict[str, PhaseTrace]:
    """By the trainer's phase names. The micro-batch is the largest that `work` allows, unless `batch` gives one."""
    return _in_child(_trace_stage, config, work, stage, baseline, batch)


def trace_first_mixer(config: Config, lengths: list[int]) -> LayerTrace:
    """The model's first mixer, on one micro-batch of samples of these lengths."""
    return _in_child(_trace_first_mixer, config, lengths)


def _in_child[Result](function: Callable[..., Result], *args: Any) -> Result:
    """A trace patches modules and makes process groups, and neither is undone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *args).result()


class _TracedTrainer(slimecp.trainer.Trainer):
    _device = property(lambda _: META, lambda _, __: None)  # type: ignore[assignment]

    def _sum_over_replicas(self, values: dict[str, float]) -> dict[str, float]:
        return dict(values)


def _trace_stage(
    config: Config, work: Workload, stage: int, baseline: bool, batch: MicroBatch | None
) -> dict[str, PhaseTrace]:
    rank, phases = RankShape(config, work), {}
    device = _become_rank(config, rank, stage)

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        resident, flops = device.live, device.flops
        device.reset_peak()
        yield
        phases[name] = PhaseTrace(
            resident, device.peak, device.largest, (device.flops - flops) // len(step.micro_batches)
        )

    mock.patch.object(Meter, "phase", staticmethod(phase)).start()
    if baseline:
        memory_baseline.install()
    # One more micro-batch than the stage keeps in flight reaches the pipeline's steady state.
    step = _step(config, work, len(config.stage_layers) - stage + 1)
    if batch:
        step = replace(step, micro_batches=(batch,) * len(step.micro_batches))
    with device:
        trainer = _TracedTrainer(_as_on_a_gpu(config), load_trainer_hooks(config))
        trainer.train(0, [step])
        if config.eval.val_size:
            trainer.validate([step] * config.data_parallel_size)
        if not (baseline or config.debug.debug_train_only):
            _send_weights(trainer, config)
    return phases


def _send_weights(trainer: slimecp.trainer.Trainer, config: Config) -> None:
    cluster, in_flight = config.cluster, []
    wanted = shards.Gathering(cluster.update_weight_buffer_size, engine_transforms(config), cluster.colocate)
    for bucket in into_buckets(trainer.named_weights(wanted), wanted.bucket_bytes):
        in_flight[:] = [bucket.pack(META)]
        del bucket


def _trace_first_mixer(config: Config, lengths: list[int]) -> LayerTrace:
    rank = RankShape(config, Workload(max(lengths), sum(lengths)))
    with _become_rank(config, rank, 0) as device:
        groups = trainer_module.initialize_groups(config)
        layer = build_model(_as_on_a_gpu(config), groups).decoder.layers[0]
        mixer = getattr(layer, layer.spec.blocks[0].module)
        pack = common.Pack(layout=SequenceLayout(lengths, groups.cp, multiple=token_multiple(config)))
        shape = (rank.own_tokens, 1, config.architecture.hidden_size)
        hidden = torch.empty(shape, dtype=getattr(torch, config.dtype), device=META, requires_grad=True)
        live, exchanged = device.live, device.exchanged
        output = mixer(hidden, pack)
        saved = device.live - live
        output.backward(torch.empty_like(output))
    return LayerTrace(saved, device.exchanged - exchanged)


def _become_rank(config: Config, rank: RankShape, stage: int) -> CountingDevice:
    """A stage's first rank holds the last block of the context, whose queries see every key."""
    first_rank = stage * config.world_size // len(config.stage_layers)
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=first_rank, world_size=config.world_size)
    warnings.simplefilter("ignore")  # Megatron's advice on speed
    _replace_the_outside_world(config, rank)
    device = CountingDevice()
    _count_attention(device)
    return device


def _count_attention(device: CountingDevice) -> None:
    """As model FLOPs count it: backward is twice forward, though the kernel also makes the scores again."""

    def counting(run: Callable, worth: int) -> Callable:
        def call(kernel: TracedFlash, queries: torch.Tensor, *rest: Any) -> Any:
            device.flops += worth * 4 * queries.shape[1:].numel() * rest[-1].pairs
            return run(kernel, queries, *rest)

        return call

    TracedFlash.forward, TracedFlash.backward = counting(TracedFlash.forward, 1), counting(TracedFlash.backward, 2)


def _as_on_a_gpu(config: Config) -> Config:
    """The settings that a GPU would choose by itself, spelled out for a process that has none."""
    return replace(
        config,
        device="cpu",
        model=replace(config.model, gdn_backend="triton"),
        tracking=replace(config.tracking, use_rollout_entropy=True),  # so that the old-policy pass runs
    )


def _step(config: Config, work: Workload, micro_batches: int) -> TrainStep:
    """Full micro-batches of the longest samples, with every token but the first scored."""
    whole, rest = divmod(work.micro_batch_tokens, work.context_len)
    lengths = [rest] * (rest > 1) + [work.context_len] * whole
    batch = MicroBatch(
        tuple(TrainSequence(np.zeros(n, np.int32), np.ones(n - 1, np.bool_), n - 1, reward=1.0) for n in lengths)
    )
    return TrainStep((batch,) * micro_batches, config.rollout.global_batch_size, work.micro_batch_tokens)


def _replace_the_outside_world(config: Config, rank: RankShape) -> None:
    """Files, other ranks, and whatever needs values or a GPU: the self-check, the router, the head's tiles."""
    start_without_files(config, lambda *_: None)

    def stream() -> list[int]:
        tensors = 2 if config.mtp.enable_mtp_training and torch.is_grad_enabled() else 1  # with the embeddings
        return [tensors * rank.own_tokens, 1, config.architecture.hidden_size]

    replacements = [
        (torch.cuda, "current_device", lambda: META),
        (dist, "new_group", lambda ranks=None, *_, new_group=dist.new_group, **__: new_group(ranks)),  # no gloo groups
        (torch.Tensor, "type", _cuda_type_name),
        (torch, "Generator", lambda *_, generator=torch.Generator: generator()),
        (trainer_module, "check_kernels", lambda *_: None),
        (trainer_module, "reading_metrics", lambda _: {}),
        (trainer_module, "WeightGatherer", lone_gatherer(config)),
        (heads, "head_tile", lambda _: rank.head_tile),
        (passes, "token_multiple", lambda _: token_multiple(config)),
        (p2p_communication.P2PCommunicator, "_communicate_shapes", lambda *_: (stream(), stream())),
        (p2p_communication, "_batched_p2p_ops", lambda **_: []),
        (dispatch, "rows_by_rank", partial(_route_evenly, rank)),
        (passes, "Recomputation", lambda _, groups: Recomputation(_with_a_card(config), groups)),
    ]
    for owner, name, value in replacements:
        mock.patch.object(owner, name, value).start()


def _with_a_card(config: Config) -> Config:
    cluster = replace(config.cluster, gpu_memory_gib=config.cluster.gpu_memory_gib or DEFAULT_CARD / GIB)
    return replace(config, device="cuda", cluster=cluster)


def _cuda_type_name(tensor: torch.Tensor, *args: Any, type_name: Callable = torch.Tensor.type) -> Any:
    """Megatron's optimizer sorts parameters by these names."""
    return type_name(tensor, *args) if args else type_name(tensor).replace(".meta", "")


def _route_evenly(rank: RankShape, *_: torch.Tensor) -> list[list[int]]:
    """Every rank is sent the same share, but this one's experts get the planner's surplus."""
    share = rank.own_tokens * rank.config.model.moe_router_topk // rank.ep
    return [[share] * rank.ep, [int(share * ROUTING_IMBALANCE)] * rank.ep]
