"""The collectives of one weight sync on a rank of a large job, traced on tensors without data.

python -m benchmarks.weight_sync
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.memory import REFERENCE, configure
from benchmarks.memory_device import META, CountingDevice
from harness.shards import empty_shards, lone_gatherer
from slimecp.blocks.model_table import weight_table
from slimecp.config import Config
from slimecp.engine.client import EngineClient
from slimecp.engine.sync import sender
from slimecp.engine.sync.buckets import Bucket, IpcHandle
from slimecp.engine.sync.transport import Receiver
from slimecp.planner.engine_report import engine_json
from slimecp.planner.estimate import GIB
from slimecp.planner.plan import make_plan

COLOCATED = f"{REFERENCE} --colocate --rollout-num-gpus-per-engine 4"
SEPARATE = f"{REFERENCE} --rollout-num-gpus 32 --rollout-num-gpus-per-engine 4"


@dataclass(frozen=True)
class SyncTrace:
    collectives: int
    buckets: int
    tensors: int
    bytes_between_stages: int  # that this rank sends or receives
    peak: int  # bytes that the sync holds
    bytes_sent: int  # to an engine


def trace_sync(config: Config, capability: tuple[int, int] = (9, 0)) -> SyncTrace:
    """Of rank 0, which has the most to do, with the room that the plan leaves it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:  # the patches are not undone
        return child.submit(_trace_sync, config, capability).result()


class _Collectives(CountingDevice):
    count = broadcast_bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        self.count += operator.namespace == "c10d"
        if operator is torch.ops.c10d.broadcast_.default:
            self.broadcast_bytes += args[0][0].nbytes
        return super().__torch_dispatch__(operator, types, args, kwargs)


def _trace_sync(config: Config, capability: tuple[int, int]) -> SyncTrace:
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=config.world_size)
    plan, posts, engine_broadcasts = make_plan(config), [], mock.Mock()
    usage = plan.stages[0].phases["weight_sync"]

    class Group:
        reaches = staticmethod(lambda _: True)

        def send(self, *_: Any) -> None:
            engine_broadcasts()

    sizes, pack = [], Bucket.pack

    def pack_and_count(bucket: Bucket, device: torch.device) -> torch.Tensor:
        sizes.append((buffer := pack(bucket, device)).nbytes)
        return buffer

    card = mock.Mock(current_device=lambda: 0, is_initialized=lambda: False, get_device_capability=lambda: capability)
    for owner, name, value in [
        (torch, "cuda", card),
        (Bucket, "pack", pack_and_count),
        (dist, "new_group", lambda ranks=None, *_, new_group=dist.new_group, **__: new_group(ranks)),  # no gloo groups
        (sender, "_free_bytes", lambda _: plan.capacity - usage.total + usage.working),
        (sender, "BroadcastGroup", lambda *_: Group()),
        (sender, "_load", lambda *_: posts.append(None)),
        (IpcHandle, "of", lambda _: IpcHandle(int, ())),
    ]:
        mock.patch.object(owner, name, value).start()
    table = weight_table(config.architecture, config.parallel.tensor_model_parallel_size)
    shards = empty_shards(config, table, 0, META)
    gatherer = lone_gatherer(config)(table, shards, META, config.cluster.actor_num_gpus_per_node)
    weight_sender = sender.WeightSender(config, 0, "")
    weight_sender._device = META
    receiver = Receiver(EngineClient("engine", "", 1), config.cluster.rollout_num_gpus_per_engine, 0)
    with _Collectives() as device:
        device.reset_peak()
        names = weight_sender.sync(lambda wanted: gatherer.named_tensors(None, wanted), [receiver], 1)
    broadcasts = engine_broadcasts.call_count
    return SyncTrace(
        device.count + broadcasts, len(posts) + broadcasts, len(names), device.broadcast_bytes, device.peak, sum(sizes)
    )


def main(folder: Path) -> None:
    print(f"{'64 GPUs':<22}{'collectives':>12}{'buckets':>9}{'tensors':>9}{'GiB PP':>8}{'GiB held':>10}{'est. s':>8}")
    for name, size, flags in [
        ("27B, colocated", "27B", COLOCATED),
        ("27B, separate", "27B", SEPARATE),
        ("35B-A3B, colocated", "35B-A3B", f"{COLOCATED} --expert-model-parallel-size 8"),
    ]:
        config = configure(folder, size, flags)
        trace, seconds = trace_sync(config), engine_json(make_plan(config))["estimated_weight_sync_seconds"]
        sizes = f"{trace.bytes_between_stages / GIB:8.1f}{trace.peak / GIB:10.1f}"
        print(f"{name:<22}{trace.collectives:12}{trace.buckets:9}{trace.tensors:9}{sizes}{seconds:8.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shapes:
        main(Path(shapes))
