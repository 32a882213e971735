"""Takes one trainer rank of a job through whole iterations, with the calls of `slimecp.loop` in their order."""

import base64
import io
import logging
import math
import pickle
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from unittest import mock

import numpy as np
import torch
from torch.distributed import distributed_c10d
from torch.multiprocessing.reductions import rebuild_cuda_tensor
from triton.runtime.jit import JITFunction

from harness.null_gpu import probes
from harness.null_gpu.rank import start_rank
from slimecp.batch import ROLLOUT_LOG_PROBS, ROUTED_EXPERTS, TEACHER_LOG_PROBS, TrainSequence, with_columns
from slimecp.engine.sync.buckets import Bucket
from slimecp.engine.sync.protocol import SyncSource
from slimecp.engine.sync.transport import Receiver
from slimecp.image_spans import Image, ImageSpan
from slimecp.packing import pack_rollout, pack_validation
from slimecp.planner.communicators import communicator_count
from slimecp.planner.estimate import FRAGMENTATION, GIB, Estimator
from slimecp.planner.tower import LARGEST_IMAGE
from slimecp.planner.weight_sync import _BUCKETS_OF_ROOM, bucket_bytes
from slimecp.planner.workload import Workload, implied_context
from slimecp.routed_experts import RoutingShape, id_type
from slimecp.trainer import Trainer

_WORKSPACES = GIB // 8  # cuBLAS's, which the plan counts with the CUDA context, and which torch allocates
_MEDIAN_SHARE = 1 / 64  # of the context. Short samples make few micro-batches, and so a quick rehearsal


@dataclass(frozen=True)
class Memory:
    """Bytes at the peak of one part of an iteration."""

    allocated: int
    reserved: int
    planned: int  # without allowances, like `allocated`


@dataclass
class Rehearsal:
    memory: dict[str, Memory] = field(default_factory=dict)
    communicators: list[str] = field(default_factory=list)
    planned_communicators: int = 0
    late: list[str] = field(default_factory=list)  # connections that NCCL makes after the start
    unused: list[str] = field(default_factory=list)
    late_kernels: list[str] = field(default_factory=list)  # binaries that the start-up check has not run
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # of the last iteration, and sync/<dtype>: bytes sent
    micro_batches: int = 0
    shared_tokens: int = 0
    synced_tensors: int = 0

    @property
    def faults(self) -> list[str]:
        found = [f"opened late: {name}" for name in self.late] + [f"never used: {name}" for name in self.unused]
        found += [f"compiled after the start-up check: {name}" for name in self.late_kernels] + self.warnings
        if len(self.communicators) > self.planned_communicators:
            found.append(f"the plan allows for {self.planned_communicators} communicators, not {self.communicators}")
        for part, memory in self.memory.items():
            held = memory.allocated if memory.planned else memory.reserved  # an offloaded rank may cache nothing
            if held > memory.planned + _WORKSPACES:
                found.append(f"{part}: {held / GIB:.2f} GiB, where the plan has {memory.planned / GIB:.2f}")
        return found


def rehearse_trainer(config, rank=0, iterations=2, weights=True):
    """Under --colocate, `rank` must be an engine's first. Without `weights`, the model's files are not read."""
    result = Rehearsal()
    warnings = BufferingHandler(1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("slimecp.ops").addHandler(warnings)  # such as that a kernel was passed over
    with _warm_up_calls() as warm_up:
        job = _Rank(config, rank, weights, result)
    started = probes.nccl_call_count()
    with _compilations(result.late_kernels):
        job.sync()
        for rollout_id in range(iterations):
            job.iterate(rollout_id)
    job.trainer.wait_for_save()
    _account_for_connections(result, warm_up, started)
    result.warnings = [record.getMessage() for record in warnings.buffer]
    result.planned_communicators = communicator_count(config)
    return result


class _Rank:
    def __init__(self, config, rank, weights, result):
        self._config, self._result, self._version = config, result, 0
        torch.cuda.set_device(rank % config.cluster.actor_num_gpus_per_node)
        self._capacity, work = torch.cuda.mem_get_info()[1], Workload.of(config, implied_context(config).length)
        stages = Estimator(config, self._capacity).stages(config, work)
        phases = stages[rank * len(stages) // config.world_size].phases
        self._training = [usage for name, usage in phases.items() if name not in ("weight_sync", "generation")]
        self._syncing = [phases["weight_sync"]] if "weight_sync" in phases else []
        with self._measured("start", phases.values()):
            self._actor = start_rank(config, rank, weights)
            self.trainer = self._actor.run(lambda trainer: trainer)
            if config.cluster.offload_train:
                self.trainer.offload()
        width = config.cluster.rollout_num_gpus_per_engine
        self._receivers = [Receiver(_Engine(), width, first) for first in range(0, config.world_size, width)]
        self._transport = SyncSource.of(config, self).transport

    def send_weights(self, receivers, version):
        return self._actor.send_weights(receivers, version)

    def save_hf(self, folder, exact=False):
        self.trainer.save_hf(folder, exact)

    def sync(self):
        if self._config.debug.debug_train_only:
            return
        self._version += 1
        # The plan has the smallest buckets. Larger ones are taken where there is room for several of them.
        bucket = bucket_bytes(self._config, self._capacity - torch.cuda.memory_allocated())
        grown = bucket > self._config.cluster.update_weight_buffer_size
        with self._measured("sync", self._syncing, grown * (torch.cuda.memory_allocated() + _BUCKETS_OF_ROOM * bucket)):
            with _sent_bytes() as sent:
                self._result.synced_tensors = len(self._transport.send(self._receivers, self._version))
            self._result.metrics.update(sent)

    def iterate(self, rollout_id):
        config, trainer, options = self._config, self.trainer, self._config.checkpoint
        sequences = _rollout(config, rollout_id)
        steps = pack_rollout(sequences, config, trainer.capacity())[trainer.data_parallel_rank]
        batches = [batch for step in steps for batch in step.micro_batches]
        self._result.micro_batches += len(batches)
        self._result.shared_tokens += sum(sum(batch.shared) for batch in batches)
        with self._measured("training", self._training + self._syncing * bool(options.save_hf)):
            if config.cluster.offload_train:
                trainer.onload()
            self._update(rollout_id, steps)
            trainer.fingerprint()
            if options.save_hf:
                trainer.save_hf(options.save_hf.format(rollout_id=rollout_id))
            if options.save_interval and (rollout_id + 1) % options.save_interval == 0:
                trainer.save(rollout_id, self._version)
            if config.eval.val_size:
                self._result.metrics |= trainer.validate(pack_validation(sequences[:4], config, trainer.capacity()))
            if config.cluster.offload_train:
                trainer.offload()
        if config.cluster.offload_train:
            with self._measured("offloaded", []):
                pass
        self.sync()

    def _update(self, rollout_id, steps):
        reports = []
        if self._config.algorithm.use_critic:  # only a replica's speaker gets the answers, so play that rank
            if self._config.algorithm.kl_coef:
                steps = with_columns(steps, self.trainer.annotate(steps))
            steps = with_columns(steps, self.trainer.annotate_values(steps))
            reports.append(self.trainer.train_critic(rollout_id, steps))
        for report in [*reports, self.trainer.train(rollout_id, steps)]:
            self._result.metrics |= report.rollout | report.steps[-1]

    @contextmanager
    def _measured(self, part, usages, spare=0):
        """The allocator gets only the room that the plan leaves it, so it fails where a full card would."""
        earlier = self._result.memory.get(part, Memory(0, 0, 0))
        allocated, reserved, reset = [earlier.allocated], [earlier.reserved], torch.cuda.reset_peak_memory_stats
        planned = max([spare, *(each.tensors for each in usages)])
        room = max([spare, *(each.tensors + FRAGMENTATION * (each.activations + each.working) for each in usages)])

        def note_and_reset():
            allocated.append(torch.cuda.max_memory_allocated())
            reserved.append(torch.cuda.max_memory_reserved())
            reset()

        torch.cuda.set_per_process_memory_fraction(min((room + _WORKSPACES) / self._capacity, 1.0))
        reset()
        with mock.patch.object(torch.cuda, "reset_peak_memory_stats", note_and_reset):  # the trainer's meter calls it
            yield
        note_and_reset()
        self._result.memory[part] = Memory(max(allocated), max(reserved), planned)


def _rollout(config, rollout_id):
    """Groups that share their prompt. The first is as long as the flags allow, and the others are of mixed lengths."""
    options, random = config.rollout, np.random.default_rng(rollout_id)
    context, group = implied_context(config).length, options.n_samples_per_prompt
    prompt = options.rollout_max_prompt_len if "rollout_max_prompt_len" in config.given else context // 512
    lengths = prompt + random.lognormal(np.log(_MEDIAN_SHARE * context), 0.8, options.samples_per_rollout).astype(int)
    lengths[:group] = context
    sequences = []
    for index, length in enumerate(lengths.clip(prompt + 1, context).tolist()):
        tokens, response = np.full(length, index % 128, np.int32), length - prompt
        tokens[:prompt] = index // group % 128
        columns = {ROLLOUT_LOG_PROBS: np.zeros(response, np.float32)}
        if config.distillation.opd_type == "sglang":
            columns[TEACHER_LOG_PROBS] = np.zeros(response, np.float32)
        if config.routing.use_rollout_routing_replay:
            moe = RoutingShape.of(config.architecture)
            columns[ROUTED_EXPERTS] = np.zeros((length, moe.layers, moe.top_k), id_type(moe.experts))
        mask = np.ones(response, bool)
        sequences.append(TrainSequence(tokens, mask, response, index % 2 - 0.5, index=index, columns=columns))
    if tower := config.architecture.tower:
        return [replace(each, image_spans=_images(tower, each, group, rollout_id)) for each in sequences]
    return sequences


def _images(tower, sequence, group, rollout_id):
    """A group's own images of a megapixel, 100 in 128K tokens. The second sample starts with the largest there is."""
    side = math.isqrt(min(LARGEST_IMAGE, len(sequence.tokens) // 2)) if sequence.index == 1 else 32
    spans, start = [], 16
    while start + side**2 < len(sequence.tokens):
        pixels = np.broadcast_to(np.uint8(0), (side * tower.token_side, side * tower.token_side, 3))
        digest = f"{rollout_id} {sequence.index // group} {start}".encode() + bytes([side])
        spans.append(ImageSpan(start, side, side, Image(digest, pixels)))
        start, side = spans[-1].stop + 286, 32
    return tuple(spans)


class _Engine:
    """A client of an engine that takes whatever it is sent, and drops the handles."""

    def within(self, _):
        return self

    def request(self, *_):
        return {}

    def post(self, _, serialized_named_tensors=(), **__):
        for payload in serialized_named_tensors[:1]:  # the others stand for the absent ranks' buckets
            _HandleReader(io.BytesIO(base64.b64decode(payload))).load()
        return {}


class _HandleReader(pickle.Unpickler):
    def find_class(self, module, name):
        if (found := super().find_class(module, name)) is not rebuild_cuda_tensor:
            return found
        return lambda *arguments: torch.UntypedStorage._release_ipc_counter_cuda(*arguments[11:13])


@contextmanager
def _warm_up_calls():
    """Yields a set, which gets the numbers of the NCCL calls that serve only to make connections."""
    numbers, open_communicators = set(), Trainer.open_communicators

    def open_and_note(trainer):
        first = probes.nccl_call_count()
        open_communicators(trainer)
        numbers.update(range(first, probes.nccl_call_count()))

    with mock.patch.object(Trainer, "open_communicators", open_and_note):
        yield numbers


@contextmanager
def _sent_bytes():
    sent, pack = Counter(), Bucket.pack

    def count_and_pack(bucket, device):
        for _, tensor in bucket.tensors:
            sent[f"sync/{str(tensor.dtype).removeprefix('torch.')}"] += tensor.nbytes
        return pack(bucket, device)

    with mock.patch.object(Bucket, "pack", count_and_pack):
        yield sent


def _compilations(names):
    """Inside, `names` gets each kernel for which Triton has no binary yet, with all that it would compile in."""
    compile_kernel = JITFunction._do_compile

    def note_and_compile(kernel, key, *rest):
        names.append(f"{kernel.__name__} {key}")
        return compile_kernel(kernel, key, *rest)

    return mock.patch.object(JITFunction, "_do_compile", note_and_compile)


def _account_for_connections(result, warm_up, started):
    names, first_made, used = _communicator_names(), {}, set()
    calls = probes.nccl_calls()
    for number, call in enumerate(calls):
        # The group that reaches the engines is in no table of torch's, and cannot be made before they have started.
        if call.communicator not in names and call.name in ("ncclCommInitRank", "ncclBroadcast"):
            continue
        for kind in _connections(call):
            connection = f"{kind} of {names.get(call.communicator, 'an unnamed communicator')}"
            first_made.setdefault(connection, number)
            if number not in warm_up:
                used.add(connection)
    result.communicators = sorted(names.values())
    result.late = [connection for connection, number in first_made.items() if number >= started]
    result.unused = [connection for connection in first_made if connection not in used]


def _connections(call):
    """NCCL gives each its own buffers, at its first use."""
    if call.size == 1 or call.name.startswith("ncclComm"):
        return []
    if call.name in ("ncclSend", "ncclRecv"):
        return [f"the link to rank {call.peer}"]
    if call.name == "ncclAlltoAll":
        return [f"the link to rank {peer}" for peer in range(call.size)]
    return ["the rings", "the trees"] if call.name == "ncclAllReduce" else ["the rings"]


def _communicator_names():
    names, seen = {}, Counter()
    for group in distributed_c10d._world.pg_map:
        is_nccl = group.size() > 1 and distributed_c10d.get_backend(group) == "nccl"
        if address := is_nccl and group._get_backend(torch.device("cuda"))._comm_ptr():
            name = f"{group.group_desc.lower()} ({group.size()} ranks)"
            seen[name] += 1
            names[address] = name + f" no. {seen[name]}" * (seen[name] > 1)
    return names
