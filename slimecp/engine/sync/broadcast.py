"""The process group through which trainer rank 0 sends buckets to engines on other GPUs."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from slimecp.engine.client import EngineDown
from slimecp.engine.rendezvous import open_store
from slimecp.engine.sync.transport import Receiver
from slimecp.errors import JobError
from slimecp.system import scoped
from slimecp.system.threads import concurrently, in_background

# Every group has this name, so that any trainer can end the one that an earlier trainer left on an engine.
_NAME = "slimecp"
_GRACE_SECONDS = 10


class BroadcastGroup:
    """Trainer rank 0 and every rank of some engines, in a group that torch's own world knows nothing of."""

    def __init__(self, receivers: Sequence[Receiver], host: str, device: torch.device, timeout: timedelta) -> None:
        self._receivers, self._device, self._timeout = list(receivers), device, timeout
        self._connected = False
        store = open_store(host, timeout)
        backend = "nccl" if device.type == "cuda" else "gloo"
        *offsets, size = accumulate((receiver.gpu_count for receiver in receivers), initial=1)
        fields = {"master_address": host, "master_port": store.port, "world_size": size, "backend": backend}

        def join() -> Any:
            # The prefixes that SGLang, and then torch, put before the keys on an engine's side.
            shared: dist.Store = store
            for prefix in (_NAME, f"{_NAME}/", f"{device.type}/"):
                shared = dist.PrefixStore(prefix, shared)
            if device.type != "cuda":
                return dist.ProcessGroupGloo(shared, 0, size, timeout)
            # Such a group has no watchdog, and raises its errors from `wait`. A watchdog that meets an error ends the
            # process: at once or, if told not to, through the default group's monitor some minutes later.
            with scoped.variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
                return dist.ProcessGroupNCCL(shared, 0, size, timeout)  # type: ignore[arg-type]

        def invite(receiver: Receiver, offset: int) -> None:
            _dismiss(receiver)
            receiver.client.post("/init_weights_update_group", group_name=_NAME, rank_offset=offset, **fields)

        invitations = (partial(invite, *each) for each in zip(receivers, offsets, strict=True))
        self._backend = self._together(join, *invitations)[0]

    def reaches(self, receivers: Sequence[Receiver]) -> bool:
        return self._receivers == list(receivers)

    def send(self, buffer: Tensor, fields: dict[str, Any]) -> None:
        """Under NCCL an engine answers as soon as it has queued its side, so only the broadcast shows its death."""
        unsent = [buffer]

        def broadcast() -> None:
            if self._device.type != "cuda":
                self._backend.broadcast(unsent).wait()
                return
            torch.cuda.set_device(self._device)
            if not self._connected:
                # Nothing can end this call if an engine never joins, so the thread holds no bucket during it.
                self._backend.eager_connect_single_device(self._device)
                self._connected = True
            # On the default stream it would hold up the gathering of the next bucket.
            with torch.cuda.stream(torch.cuda.Stream()):
                self._backend.broadcast(unsent).wait()

        route = "/update_weights_from_distributed"
        requests = (partial(to.client.post, route, group_name=_NAME, **fields) for to in self._receivers)
        try:
            self._together(broadcast, *requests)
        finally:
            unsent.clear()

    def leave(self, broken: bool = False) -> None:
        """Ends the group for all its members at once, as NCCL may have each wait for the others on its node.

        The engines of a `broken` one may be stuck until they are restarted, and are not waited for.
        """
        own = in_background(self._backend.abort)
        others = [in_background(partial(_dismiss, receiver)) for receiver in self._receivers]
        futures.wait([] if broken else others)
        futures.wait([own], _GRACE_SECONDS)

    def _together(self, *calls: Callable[[], Any]) -> list[Any]:
        # A request's own deadline comes first, since its error names the engine.
        seconds = self._timeout.total_seconds() + _GRACE_SECONDS
        try:
            return in_background(partial(concurrently, *calls)).result(seconds)
        except (RuntimeError, TimeoutError) as error:
            engines = ", ".join(str(receiver.client) for receiver in self._receivers)
            cause = str(error).partition("\nException raised from")[0] or f"it did not end within {seconds:g} s"
            raise EngineDown(f"the weight broadcast to {engines} failed: {cause}") from None


def _dismiss(receiver: Receiver) -> None:
    """SGLang keeps a group, and its GPU buffers, until this request. The engine may have none, or be gone."""
    with contextlib.suppress(JobError):
        receiver.client.post("/destroy_weights_update_group", group_name=_NAME)
