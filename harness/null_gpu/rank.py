"""Lets one process on the null GPU be any trainer rank of a job, with the real ProcessGroupNCCL and allocator.

No peer is there, and the card answers every read with zeros. So the few things that a rank's host learns from its peers
or from the card are supplied here. Nothing is undone: use a process, or a fork, of its own.
"""

import os
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

from harness.no_files import start_without_files
from harness.shards import lone_gatherer
from slimecp.batch import MicroBatch, TrainSequence, TrainStep
from slimecp.cluster.actors import TrainerActor
from slimecp.cluster.placement import Bundle, NodeFacts, Slot
from slimecp.cluster.ranks import _environment
from slimecp.trainer import passes
from slimecp.weights.shards import WeightGatherer

_HOST = "127.0.0.1"
# They would ask the store about ranks that do not exist.
_NO_MONITORING = dict.fromkeys(
    ("TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_PROPAGATE_ERROR"), "0"
)


def start_rank(config, rank=0, weights=False):
    """The `TrainerActor` of a job, built as Ray would have it built. Without `weights`, config.json is all it reads."""
    _prepare(config, rank, weights)
    actor = TrainerActor(config, rank, rank % config.cluster.actor_num_gpus_per_node, _HOST, os.getcwd())
    actor._store = _LoneStore()
    actor.build(_HOST, 0)
    return actor


def become(config, rank=0, weights=False):
    """For code that builds a `Trainer`, or less, itself."""
    _prepare(config, rank, weights)
    torch.cuda.set_device(rank % config.cluster.actor_num_gpus_per_node)
    dist.init_process_group("nccl", store=_LoneStore(), rank=rank, world_size=config.world_size)


def join_alone(rank, size):
    """For code that needs a process group, and no job."""
    os.environ.update(_NO_MONITORING)
    dist.init_process_group("nccl", store=_LoneStore(), rank=rank, world_size=size)


def step_of(*micro_batches, prompt=100):
    """A step of these micro-batches, each given as its samples' lengths."""

    def sequence(length):
        response = max(1, length - prompt)
        log_probs = np.zeros(response, np.float32)
        return TrainSequence(np.zeros(length, np.int32), np.ones(response, bool), response, 1.0, 1.0, log_probs)

    batches = tuple(MicroBatch(tuple(map(sequence, lengths))) for lengths in micro_batches)
    return TrainStep(batches, sum(map(len, micro_batches)), sum(map(sum, micro_batches)))


def _prepare(config, rank, weights):
    width = config.cluster.actor_num_gpus_per_node
    slot = Slot(Bundle(0, width, None, NodeFacts(_HOST, tuple(map(str, range(width))), 1), _HOST), rank % width)
    os.environ.update(_environment(config, rank, slot, [slot]) | _NO_MONITORING)
    torch._C._accelerator_setAllocatorSettings(os.environ.get("PYTORCH_ALLOC_CONF", ""))  # a job's is set before import
    if not weights:
        start_without_files(config, lambda *_: None)
    _answer_for_peers(config)
    _answer_for_stages(config)
    _answer_for_the_card()
    _save_alone()


class _LoneStore(dist.Store):
    """Whatever a rank waits for has happened."""

    _alive = []  # noqa: RUF012  (torch keeps no reference to a store's Python half)

    def __init__(self):
        super().__init__()
        self._alive.append(self)

    def set(self, *_):
        pass

    def wait(self, *_):
        pass

    def get(self, _):
        return bytes(128)  # a communicator's id

    def add(self, *_):
        return 1 << 20

    def check(self, _):
        return False

    def delete_key(self, _):
        return True

    def clone(self):
        return self


def _answer_for_peers(config):
    """Every peer says what this rank says, except about the weights that it holds."""
    new_group = dist.new_group

    def group_without_gloo(ranks=None, timeout=None, backend=None, *rest, **options):
        return new_group(ranks, timeout, "fake" if backend == "gloo" else backend, *rest, **options)

    def all_gather_object(gathered, own, group=None):
        if dist.get_backend(group) == "nccl":  # so that the communicator is used as it would be
            sizes = torch.empty(len(gathered), dtype=torch.long, device="cuda")
            dist.all_gather(list(sizes.split(1)), sizes.new_empty(1), group=group)
        gathered[:] = [own] * len(gathered)

    def broadcast_object_list(_, src=None, group=None, **__):
        if dist.get_backend(group) == "nccl":
            dist.broadcast(torch.empty(1, device="cuda"), src, group)

    dist.new_group = group_without_gloo
    dist.all_gather_object, dist.broadcast_object_list = all_gather_object, broadcast_object_list
    mock.patch.object(WeightGatherer, "_everyones_share", lone_gatherer(config)._everyones_share).start()


def _save_alone():
    """The rank writes its own part of a checkpoint, as if that were the whole."""
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    mock.patch.object(strategy, "validate_global_plan", lambda *_: []).start()
    mock.patch.object(dcp, "save", partial(dcp.save, no_dist=True)).start()


def _answer_for_stages(config):
    """A neighbouring stage sends, for each micro-batch, a tensor of the shape that this one would."""
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    run, exchange = passes.Passes._run, P2PCommunicator._communicate_shapes
    cuts = config.parallel.tensor_model_parallel_size if config.parallel.sequence_parallel else 1
    forward, backward = [], []

    def run_and_note(self, micro_batches, *rest, **options):
        forward[:] = backward[:] = [(self, each) for each in micro_batches]
        return run(self, micro_batches, *rest, **options)

    def next_shape(waiting):
        owner, micro_batch = waiting.pop(0)
        tensors = 2 if owner._side and torch.is_grad_enabled() else 1  # the embeddings travel for an MTP head
        return [tensors * owner.layout(micro_batch).local_tokens // cuts, 1, config.architecture.hidden_size]

    def exchange_and_answer(self, to_next, to_previous, from_previous, from_next, *rest, **options):
        nothing, _ = exchange(self, to_next, to_previous, from_previous, from_next, *rest, **options)
        return next_shape(forward) if from_previous else nothing, next_shape(backward) if from_next else nothing

    mock.patch.object(passes.Passes, "_run", run_and_note).start()
    mock.patch.object(P2PCommunicator, "_communicate_shapes", exchange_and_answer).start()


def _answer_for_the_card():
    """The fastest attention kernel is right, and the router loads all experts alike."""
    from slimecp.models import dispatch
    from slimecp.ops.attention import choice

    route_of, rows_by_rank, copies = dispatch.Route.of, dispatch.rows_by_rank, []

    def route_and_note(chosen, *rest):
        copies[:] = [chosen.numel()]
        return route_of(chosen, *rest)

    def even_rows(leaving, arriving):
        ranks = len(rows_by_rank(leaving, arriving)[0])
        return [[(copies[0] + rank) // ranks for rank in range(ranks)]] * 2

    mock.patch.object(choice, "relative_error", lambda *_: 0.0).start()
    mock.patch.object(dispatch.Route, "of", route_and_note).start()
    mock.patch.object(dispatch, "rows_by_rank", even_rows).start()
