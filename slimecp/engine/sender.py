"""The trainer's side of a weight sync: buckets go to the engines by broadcast, or by handle on shared GPUs."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from slimecp.config import Config
from slimecp.engine.buckets import Bucket, into_buckets, shareable_allocations
from slimecp.engine.client import EngineDown
from slimecp.engine.rendezvous import open_store
from slimecp.engine.threads import concurrently, for_each
from slimecp.engine.transport import Receiver
from slimecp.errors import JobError


class WeightSender:
    """Lives on every trainer rank. `host` is the address at which the engines reach rank 0."""

    def __init__(self, config: Config, rank: int, host: str) -> None:
        self._rank = rank
        self._host = host
        self._bucket_bytes = config.cluster.update_weight_buffer_size
        self._colocated = config.cluster.colocate
        self._timeout = timedelta(minutes=config.cluster.distributed_timeout_minutes)
        on_gpu = config.device == "cuda"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._handle_group: Any = None
        if on_gpu and self._colocated:
            self._handle_group = dist.new_group(backend="gloo", timeout=self._timeout)
        self._broadcast_group: _BroadcastGroup | None = None

    def send(self, weights: Iterable[tuple[str, Tensor]], receivers: Sequence[Receiver], version: int) -> list[str]:
        """Collective. Returns the names sent. Rank 0 raises an engine's failure, after keeping step to the end."""
        # The other ranks wait in the next tensor's collective, so a stuck engine must be given up well before that.
        patience = self._timeout.total_seconds() / 2
        receivers = [replace(receiver, client=receiver.client.within(patience)) for receiver in receivers]
        fields = {
            "load_format": "flattened_bucket",
            "selector": "target",
            "flush_cache": False,
            "weight_version": str(version),
        }
        names: list[str] = []
        failure = None
        for bucket in into_buckets(weights, self._bucket_bytes):
            names += [name for name, _ in bucket.tensors]
            if failure:
                continue
            try:
                if self._handle_group is not None:
                    self._share(bucket, receivers, fields)
                elif self._rank == 0:
                    (self._copy if self._colocated else self._broadcast)(bucket, receivers, fields)
            except JobError as error:
                failure = error
        if self._handle_group is not None:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()  # the engines' caches return next, and need the room
        if self._rank:
            return []
        if failure:
            raise failure
        return names

    def _broadcast(self, bucket: Bucket, receivers: Sequence[Receiver], fields: dict[str, Any]) -> None:
        if self._broadcast_group and not self._broadcast_group.reaches(receivers):
            self._broadcast_group.abandon()
            self._broadcast_group = None
        if self._broadcast_group is None:
            self._broadcast_group = _BroadcastGroup(receivers, self._host, self._device, self._timeout)
        try:
            self._broadcast_group.send(bucket.pack(self._device), bucket.description() | fields)
        except JobError:
            self._broadcast_group.abandon()
            self._broadcast_group = None
            raise

    def _copy(self, bucket: Bucket, receivers: Sequence[Receiver], fields: dict[str, Any]) -> None:
        payload = bucket.serialize(bucket.pack(self._device))
        for_each(receivers, lambda receiver: _load(receiver, [payload] * receiver.gpu_count, fields))

    def _share(self, bucket: Bucket, receivers: Sequence[Receiver], fields: dict[str, Any]) -> None:
        """Each engine rank reads the bucket of the trainer rank on its own GPU. Every rank raises a failure."""
        own = None
        # A handle that nobody opens would pin its buffer for good.
        if any(0 <= self._rank - receiver.first_rank < receiver.gpu_count for receiver in receivers):
            with shareable_allocations():
                buffer = bucket.pack(self._device)
            own = bucket.serialize(buffer)
        payloads: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(own, payloads if self._rank == 0 else None, dst=0, group=self._handle_group)
        outcome: list[JobError | None] = [None]
        if self._rank == 0:
            try:
                for_each(receivers, lambda to: _load(to, payloads[to.first_rank :][: to.gpu_count], fields))
            except JobError as error:
                outcome = [error]
        # This also keeps every buffer alive until its engine has answered.
        dist.broadcast_object_list(outcome, src=0, group=self._handle_group)
        if outcome[0]:
            raise outcome[0]


def _load(receiver: Receiver, payloads: list[str], fields: dict[str, Any]) -> None:
    receiver.client.post("/update_weights_from_tensor", serialized_named_tensors=payloads, **fields)


class _BroadcastGroup:
    """Trainer rank 0 and every rank of some engines, in a process group outside the trainer's own world."""

    def __init__(self, receivers: Sequence[Receiver], host: str, device: torch.device, timeout: timedelta) -> None:
        self._receivers = list(receivers)
        self._device = device
        self._name = f"slimecp-{uuid.uuid4().hex}"
        store = open_store(host, timeout)
        backend = "nccl" if device.type == "cuda" else "gloo"
        *offsets, size = accumulate((receiver.gpu_count for receiver in receivers), initial=1)
        fields = {"master_address": host, "master_port": store.port, "world_size": size, "backend": backend}

        def join() -> Any:
            # The same private call, with the same prefixes, that SGLang makes on its side.
            shared = dist.PrefixStore(self._name, store)
            name = distributed_c10d.GroupName(self._name)
            # The timeout outlasts the HTTP deadline, so that a stuck engine is reported before NCCL ends this process.
            group, _ = distributed_c10d._new_process_group_helper(
                size, 0, [], dist.Backend(backend), shared, name, timeout=timeout
            )
            distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}  # type: ignore[index]
            return group

        invitations = (
            partial(to.client.post, "/init_weights_update_group", group_name=self._name, rank_offset=offset, **fields)
            for to, offset in zip(receivers, offsets, strict=True)
        )
        self._group = self._together(join, *invitations)[0]

    def reaches(self, receivers: Sequence[Receiver]) -> bool:
        return self._receivers == list(receivers)

    def send(self, buffer: Tensor, fields: dict[str, Any]) -> None:
        def broadcast() -> None:
            if buffer.is_cuda:
                torch.cuda.set_device(self._device)
            dist.broadcast(buffer, src=0, group=self._group)

        if buffer.is_cuda:
            torch.cuda.synchronize()  # the broadcast runs on another thread's stream
        route = "/update_weights_from_distributed"
        requests = (partial(to.client.post, route, group_name=self._name, **fields) for to in self._receivers)
        self._together(broadcast, *requests)

    def abandon(self) -> None:
        # An unfinished NCCL broadcast would block the GPU. Destroying a gloo group would wait for its own.
        if self._device.type == "cuda":
            distributed_c10d._abort_process_group(self._group)

    def _together(self, *calls: Any) -> list[Any]:
        try:
            return concurrently(*calls)
        except RuntimeError as error:
            engines = ", ".join(str(receiver.client) for receiver in self._receivers)
            raise EngineDown(f"the weight broadcast to {engines} failed: {error}") from None
