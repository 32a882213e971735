"""The trainer's side of a weight sync: buckets go to the engines by broadcast, or by handle on shared GPUs.

A bucket is delivered in the background, while the next one is gathered and packed.
"""

import gc
import pickle
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from slimecp.config import Config
from slimecp.engine.sync.broadcast import BroadcastGroup
from slimecp.engine.sync.buckets import Bucket, IpcHandle, into_buckets, shareable_allocations, take_back
from slimecp.engine.sync.transport import Receiver, selector
from slimecp.errors import JobError
from slimecp.planner.weight_sync import bucket_bytes
from slimecp.system.threads import for_each, in_background
from slimecp.weights.fp8 import engine_format
from slimecp.weights.shards import Gathering
from slimecp.weights.transforms import engine_transforms

_MESSAGE_BYTES = 2048  # a pickled handle takes about 500

type NamedTensors = Iterable[tuple[str, Tensor]]


class WeightSender:
    """Lives on every trainer rank. `host` is the address at which the engines reach rank 0."""

    def __init__(self, config: Config, rank: int, host: str) -> None:
        self._config, self._rank, self._host = config, rank, host
        self._bucket_bytes = config.cluster.update_weight_buffer_size
        self._timeout = timedelta(minutes=config.cluster.distributed_timeout_minutes)
        # The other ranks wait in the next bucket's collective, so a stuck engine must be given up well before that.
        self._patience = self._timeout / 2
        on_gpu = config.device == "cuda"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._by_handle = on_gpu and config.cluster.colocate
        self._everyone: Any = dist.new_group(backend="gloo", timeout=self._timeout) if on_gpu else None
        self._engine_groups: dict[range, Any] = {}  # of the trainer ranks that share GPUs with one engine
        self._broadcast_group: BroadcastGroup | None = None
        self._lent: list[IpcHandle] = []

    def sync(
        self, named_weights: Callable[[Gathering], NamedTensors], receivers: Sequence[Receiver], version: int
    ) -> list[str]:
        """Like `send`, but first tells `named_weights` what the engines take and what the cards have room for."""
        if self._everyone is not None:
            room = torch.tensor(_free_bytes(self._device))
            dist.all_reduce(room, dist.ReduceOp.MIN, group=self._everyone)
            self._bucket_bytes = bucket_bytes(self._config, int(room))
        sizes: set[int | None] = {each.gpu_count for each in receivers}
        fp8, *others = {engine_format(self._config, size) for size in sizes or {None}}
        if others:
            raise JobError("FP8 engines on Blackwell must be of one size, or have --sglang-fp8-gemm-backend triton")
        transforms = engine_transforms(self._config, fp8, self._device)
        weights = named_weights(Gathering(self._bucket_bytes, transforms, on_every_rank=self._by_handle))
        return self.send(fp8.for_engines(weights) if fp8 else weights, receivers, version)

    def send(self, weights: NamedTensors, receivers: Sequence[Receiver], version: int) -> list[str]:
        """Collective. Returns the names sent. Rank 0 raises an engine's failure, after keeping step to the end."""
        take_back(self._lent)  # an engine may have died between its last answer and dropping the bucket
        patience = self._patience.total_seconds()
        receivers = [replace(receiver, client=receiver.client.within(patience)) for receiver in receivers]
        delivery = _Delivery(version, selector(self._config.architecture))
        deliver = self._way_to(receivers)
        names: list[str] = []
        for bucket in into_buckets(weights, self._bucket_bytes):
            names += [name for name, _ in bucket.tensors]
            if deliver and not delivery.failure:
                deliver(bucket, delivery)
            del bucket  # before the next one is gathered
        delivery.wait()
        if delivery.failure:
            gc.collect()  # the failed calls' frames hold their buckets
        failures = [delivery.failure]
        if self._by_handle:
            failures *= dist.get_world_size()
            dist.all_gather_object(failures, delivery.failure, group=self._everyone)
            delivery.buffer = None
            if any(failures):
                take_back(self._lent)  # an engine that restarts sizes its caches by what is free
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()  # the engines' caches return next, and need the room
        if self._rank:
            return []
        if failure := next((each for each in failures if each and not isinstance(each, _PeerFailed)), None):
            raise failure
        return names

    def _way_to(self, receivers: list[Receiver]) -> Callable[[Bucket, "_Delivery"], None] | None:
        """What this rank does with each bucket."""
        if self._by_handle:
            own = None
            for receiver in receivers:
                ranks = range(receiver.first_rank, receiver.first_rank + receiver.gpu_count)
                if ranks not in self._engine_groups:
                    self._engine_groups[ranks] = dist.new_group(list(ranks), self._timeout, "gloo")
                if self._rank in ranks:
                    own = partial(self._share, receiver, self._engine_groups[ranks])
            return own
        if self._rank:
            return None
        return partial(self._copy if self._config.cluster.colocate else self._broadcast, receivers)

    def _broadcast(self, receivers: list[Receiver], bucket: Bucket, delivery: "_Delivery") -> None:
        buffer, fields = bucket.pack(self._device), bucket.description() | delivery.fields
        if buffer.is_cuda:
            torch.cuda.current_stream().synchronize()  # the broadcast has a stream of its own

        def broadcast() -> None:
            self._broadcast_group = self._broadcast_group or BroadcastGroup(
                receivers, self._host, self._device, self._patience
            )
            try:
                self._broadcast_group.send(buffer, fields)
            except JobError:
                self._leave_broadcast_group(broken=True)
                raise

        delivery.wait()
        is_new = not (self._broadcast_group and self._broadcast_group.reaches(receivers))
        if is_new:
            self._leave_broadcast_group()
        delivery.start(broadcast)
        if is_new:
            delivery.wait()  # NCCL must not set a communicator up while this process runs collectives on others

    def _leave_broadcast_group(self, broken: bool = False) -> None:
        if self._broadcast_group:
            self._broadcast_group.leave(broken)
            self._broadcast_group = None

    def _copy(self, receivers: list[Receiver], bucket: Bucket, delivery: "_Delivery") -> None:
        payload = bucket.serialize(bucket.pack(self._device))
        delivery.start(lambda: for_each(receivers, lambda to: _load(to, [payload] * to.gpu_count, delivery.fields)))

    def _share(self, receiver: Receiver, group: Any, bucket: Bucket, delivery: "_Delivery") -> None:
        """Each engine rank reads the bucket of the trainer rank on its own GPU. The first of these posts for all."""
        with shareable_allocations():
            buffer = bucket.pack(self._device)
        try:
            self._lent.append(IpcHandle.of(buffer))
        except RuntimeError as error:
            delivery.failure = JobError(
                f"trainer rank {self._rank} cannot share GPU memory with its engine by CUDA IPC, as --colocate needs "
                f"unless --update-weight-transport is disk: {error}"
            )
        delivery.wait()
        handles = _exchange(None if delivery.failure else self._lent[-1], group)
        if None in handles:
            delivery.failure = delivery.failure or _PeerFailed()
            return
        follows_huge = delivery.buffer is not None and delivery.buffer.nbytes > 2 * max(
            buffer.nbytes, self._bucket_bytes
        )
        delivery.buffer = buffer
        torch.cuda.ipc_collect()  # the last bucket's memory can hold the next
        if follows_huge:  # such as the embedding. Its segment is not expandable, so one small tensor would pin it all
            torch.cuda.empty_cache()
        if self._rank == receiver.first_rank:
            payloads = [bucket.serialize(handle) for handle in handles]
            delivery.start(lambda: _load(receiver, payloads, delivery.fields))


class _PeerFailed(JobError):
    """Stops a rank's sending. The error that is raised is that of the peer."""


class _Delivery:
    """The bucket on its way to the engines. After a failure nothing more is sent."""

    def __init__(self, version: int, selected: str) -> None:
        self.fields = {
            "load_format": "flattened_bucket",
            "selector": selected,
            "flush_cache": False,
            "weight_version": str(version),
        }
        self.failure: JobError | None = None
        self.buffer: Tensor | None = None  # kept while an engine may be reading it
        self._running: Future[object] | None = None

    def start(self, deliver: Callable[[], object]) -> None:
        self.wait()
        if not self.failure:
            self._running = in_background(deliver)

    def wait(self) -> None:
        running, self._running = self._running, None
        try:
            if running:
                running.result()
        except JobError as error:
            self.failure = type(error)(*error.args)  # without the traceback, whose frames hold buckets


def _load(receiver: Receiver, payloads: list[str], fields: dict[str, Any]) -> None:
    receiver.client.post("/update_weights_from_tensor", serialized_named_tensors=payloads, **fields)


def _exchange(handle: IpcHandle | None, group: Any) -> list[Any]:
    """Everyone's handle in one collective, where `all_gather_object` takes two."""
    message = bytearray(pickle.dumps(handle and tuple(vars(handle).values())).ljust(_MESSAGE_BYTES))
    messages = torch.empty(group.size(), len(message), dtype=torch.uint8)
    dist.all_gather(list(messages), torch.frombuffer(message, dtype=torch.uint8), group=group)
    return [(fields := pickle.loads(row.numpy().tobytes())) and IpcHandle(*fields) for row in messages]


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
