"""Faults in NCCL and CUDA IPC during a sync leave a trainer rank alive, with its memory and the engines' groups."""

import base64
import io
import os
import pickle
import time
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import reductions

from harness import null_gpu
from harness.null_gpu import probes
from harness.null_gpu.probes import NCCL_REMOTE_ERROR, NCCL_SYSTEM_ERROR, Fault
from slimecp.config import parse_config
from slimecp.engine.client import EngineDown
from slimecp.engine.sync.sender import WeightSender
from slimecp.engine.sync.transport import Receiver
from slimecp.errors import JobError
from slimecp.system.network import LOOPBACK
from tests.engine.setups import shapes_only

BUCKETS, BUCKET_BYTES = 4, 64 << 20


@pytest.fixture(scope="module")
def process():
    with null_gpu.Process(variables={"PYTORCH_ALLOC_CONF": "expandable_segments:True"}) as process:
        process.call(_import, __name__)
        yield process


def _import(name):
    import_module(name)


class Engine:
    """Answers as SGLang does on a GPU: at once to a broadcast, and to a handle when it has opened and dropped it."""

    def __init__(self):
        self.groups, self.buckets = [], 0

    def within(self, seconds):
        return self

    def post(self, route, group_name=None, serialized_named_tensors=(), **fields):
        if route == "/init_weights_update_group":
            self.groups.append(group_name)
        elif route == "/destroy_weights_update_group":
            if group_name not in self.groups:
                raise JobError("The group to be destroyed does not exist.")
            self.groups.remove(group_name)
        else:
            self.buckets += 1
            self.take(serialized_named_tensors)

    def take(self, payloads):
        for payload in payloads:
            _Reader(io.BytesIO(base64.b64decode(payload))).load()


class _Reader(pickle.Unpickler):
    def find_class(self, module, name):
        found = super().find_class(module, name)
        if found is reductions.rebuild_cuda_tensor:
            return lambda *arguments: torch.UntypedStorage._new_shared_cuda(0, *arguments[7:10], *arguments[11:])
        return found


def new_sender(model, flags):
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    flags += f" --hf-checkpoint {model} --actor-num-gpus-per-node 1 --update-weight-buffer-size {BUCKET_BYTES}"
    return WeightSender(parse_config(flags.split(), "plan"), 0, LOOPBACK)


def send(sender, *engines):
    weights = ((str(index), torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cuda")) for index in range(BUCKETS))
    sender.send(weights, [Receiver(engine, 1, 0) for engine in engines], 1)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def watchdogs():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        try:
            names.append((thread / "comm").read_text())
        except OSError:  # it has just ended
            continue
    return sum(name.startswith("pt_nccl_watch") for name in names)


def broken_broadcast(model, fault, minutes):
    sender, engines = (
        new_sender(model, f"--rollout-num-gpus 2 --distributed-timeout-minutes {minutes}"),
        [Engine(), Engine()],
    )
    wait_until(lambda: watchdogs() == 1)  # the default group's
    fault.inject()
    with pytest.raises(EngineDown, match=r"the weight broadcast to .* failed") as caught:
        send(sender, *engines)
    wait_until(lambda: not (probes.open_communicators() or engines[0].groups or engines[1].groups))
    wait_until(lambda: torch.cuda.memory_allocated() == 0)
    del caught
    torch.cuda.synchronize()  # an unfinished broadcast would hold the card for good

    send(sender, *engines)
    assert (len(probes.open_communicators()), [len(engine.groups) for engine in engines]) == (1, [1, 1])
    assert watchdogs() == 1  # one that met the error would end the process, if only minutes later


@pytest.mark.parametrize(
    ("fault", "minutes"),
    [
        (Fault("ncclBroadcast", NCCL_REMOTE_ERROR, hangs=True, after=1), 10),
        (Fault("ncclBroadcast", hangs=True, after=BUCKETS - 1), 0.2),
        (Fault("ncclBroadcast", NCCL_SYSTEM_ERROR), 10),
        (Fault("ncclCommInitRank", NCCL_REMOTE_ERROR), 10),
    ],
    ids=["remote error", "silence in the last bucket", "refused", "cannot connect"],
)
def test_a_broken_broadcast_is_an_engines_failure(process, tmp_path, fault, minutes):
    process.call_in_fork(broken_broadcast, shapes_only(tmp_path), fault, minutes, timeout=300)


def death_while_connecting(model):
    class Dying(Engine):
        def take(self, payloads):
            wait_until(probes.nccl_call_count)
            raise EngineDown("engine 0 could not be reached")

    sender = new_sender(model, "--rollout-num-gpus 1")
    Fault("ncclCommInitRank", hangs=True).inject()
    with pytest.raises(EngineDown, match="engine 0"):
        send(sender, Dying())
    wait_until(lambda: torch.cuda.memory_allocated() == 0)
    send(sender, restarted := Engine())
    assert restarted.buckets == BUCKETS


def test_a_connection_that_never_ends_holds_no_bucket(process, tmp_path):
    process.call_in_fork(death_while_connecting, shapes_only(tmp_path), timeout=300)


def restarts(model):
    sender, survivor = new_sender(model, "--rollout-num-gpus 2"), Engine()
    for _ in range(3):
        restarted = Engine()
        send(sender, restarted)
        assert survivor.groups == []
        send(sender, survivor, restarted)
        assert (len(survivor.groups), len(restarted.groups)) == (1, 1)
        wait_until(lambda: len(probes.open_communicators()) == 1)
    send(new_sender(model, "--rollout-num-gpus 2"), survivor)  # as after the trainer's own restart
    assert len(survivor.groups) == 1


def test_an_engine_holds_one_group_whatever_restarts(process, tmp_path):
    process.call_in_fork(restarts, shapes_only(tmp_path), timeout=300)


class Failing(Engine):
    def __init__(self, bucket, reads, answers):
        super().__init__()
        self.bucket, self.reads, self.answers = bucket, reads, answers

    def take(self, payloads):
        if self.buckets != self.bucket or self.reads:
            try:
                super().take(payloads)
            except RuntimeError as error:
                raise EngineDown(f"engine 0 exited: {error}") from None
        if self.buckets == self.bucket and not self.answers:
            raise EngineDown("engine 0 could not be reached")


def broken_handover(model, engine, fault, message):
    sender = new_sender(model, "--colocate")
    try:
        if fault:
            fault.inject()
        if message:
            with pytest.raises(JobError, match=message):
                send(sender, engine)
            assert torch.cuda.memory_reserved() == 0  # the engine restarts next, and takes what is free
        else:
            send(sender, engine)
            assert torch.cuda.memory_allocated() == BUCKET_BYTES
        send(sender, restarted := Engine())
        assert (restarted.buckets, torch.cuda.memory_reserved()) == (BUCKETS, 0)
    finally:
        for counters in Path("/dev/shm").glob(f"torch_{os.getpid()}_*"):  # torch removes them only at an orderly exit
            counters.unlink()


@pytest.mark.parametrize(
    ("engine", "fault", "message"),
    [
        (Failing(1, reads=False, answers=False), None, "engine 0"),
        (Failing(2, reads=True, answers=False), None, "engine 0"),
        (Failing(BUCKETS, reads=False, answers=False), None, "engine 0"),
        (Failing(BUCKETS, reads=False, answers=True), None, None),
        (Failing(0, True, True), Fault("cudaIpcOpenMemHandle", probes.CUDA_INVALID_HANDLE, after=1), "engine 0 exited"),
        (Engine(), Fault("cudaIpcGetMemHandle", probes.CUDA_INVALID_HANDLE, after=1), "rank 0 cannot share GPU memory"),
    ],
    ids=["dead", "dies after reading", "dies at the last", "dies after its last answer", "cannot open", "cannot share"],
)
def test_a_broken_handover_gives_every_bucket_back(process, tmp_path, engine, fault, message):
    process.call_in_fork(broken_handover, shapes_only(tmp_path), engine, fault, message, timeout=300)
