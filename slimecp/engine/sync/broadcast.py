"""The process group through which trainer rank 0 sends buckets to engines on other GPUs."""

import uuid
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from slimecp.engine.client import EngineDown
from slimecp.engine.rendezvous import open_store
from slimecp.engine.sync.transport import Receiver
from slimecp.system.threads import concurrently


class BroadcastGroup:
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
            if not buffer.is_cuda:
                dist.broadcast(buffer, src=0, group=self._group)
                return
            torch.cuda.set_device(self._device)
            # On the default stream it would hold up the gathering of the next bucket.
            with torch.cuda.stream(torch.cuda.Stream()):
                dist.broadcast(buffer, src=0, group=self._group)
                torch.cuda.current_stream().synchronize()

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
