"""The null GPU refuses, counts and fails as the rehearsals assume."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from unittest import SkipTest

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from harness import null_gpu
from harness.null_gpu import library, probes


@pytest.fixture(scope="module")
def process():
    with null_gpu.Process(card="sm_100", devices=4, compile_kernels=False) as process:
        process.call(_import, __name__)
        yield process


def _import(name):
    import_module(name)


@triton.jit
def _fill(out):
    tl.store(out, 1)


def _cards():
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [(card.name, card.major, str(card.uuid)[-2:]) for card in cards]


def test_it_has_the_chosen_cards(process):
    assert process.call_in_fork(_cards) == [("NVIDIA B200", 10, "03"), ("NVIDIA B200", 10, "01")]


def _memory():
    total = torch.cuda.mem_get_info()[1]
    held = torch.ones(100 << 30, dtype=torch.uint8, device="cuda")
    assert total - torch.cuda.mem_get_info()[0] == 100 << 30
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held)
    torch.empty_like(held, device="cuda:1")
    host = torch.ones(3 << 20, dtype=torch.uint8, pin_memory=True)
    host[5:-5].copy_(held[: len(host) - 10])
    assert host.is_pinned() and host.sum() == 10


def test_memory_runs_out_and_reads_as_zeros(process):
    process.call_in_fork(_memory)


def _launches():
    x = torch.empty(64, 64, device="cuda", dtype=torch.bfloat16)
    before = probes.counts()
    (x @ x).relu()
    _fill[(4,)](x)
    done = probes.counts() - before
    with pytest.raises(RuntimeError, match="grid 1 x 65536"):
        _fill[(1, 65536)](x)
    with pytest.raises(ValueError, match="host memory"):
        _fill[(1,)](x.cpu())
    return done.launches, done.products


def test_launches_are_counted_and_checked(process):
    assert process.call_in_fork(_launches) == (2, 1)


def _faults():
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=8)
    x = torch.empty(10, device="cuda")
    probes.Fault("ncclAll*", probes.NCCL_SYSTEM_ERROR, after=1).inject()
    dist.all_reduce(x)
    assert [(each.name, each.bytes, each.size) for each in probes.nccl_calls(1)] == [("ncclAllReduce", 40, 8)]
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(x)

    probes.Fault("cudaIpcGetMemHandle", probes.CUDA_INVALID_HANDLE).inject()
    with pytest.raises(RuntimeError, match="invalid resource handle"):
        x.untyped_storage()._share_cuda_()

    probes.Fault("ncclBroadcast", hangs=True).inject()
    dist.broadcast(x, 0, async_op=True).wait()
    assert not torch.cuda.current_stream().query()
    assert len(probes.open_communicators()) == 1
    dist.group.WORLD.abort()
    assert torch.cuda.current_stream().query()
    assert not probes.open_communicators()


def test_faults_strike_once_and_a_hang_lasts_until_the_abort(process):
    process.call_in_fork(_faults)


def test_a_crash_is_reported_and_spares_the_process(process):
    with pytest.raises(RuntimeError, match="SIGABRT"):
        process.call_in_fork(os.abort)
    assert process.call(null_gpu.is_active)


def test_two_builds_at_once_give_one_library(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_CACHE", tmp_path)
    with ThreadPoolExecutor() as pool:
        folders = set(pool.map(lambda _: library._built.__wrapped__(), range(2)))
    assert folders == set(tmp_path.iterdir()) and len(folders) == 1


def test_without_gcc_a_test_is_skipped(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(SkipTest, match="gcc"):
        library._built.__wrapped__()


def test_a_job_finds_the_card():
    code = "from slimecp.config.device import detect_device; print(detect_device())"
    assert null_gpu.run([sys.executable, "-c", code]).stdout == "cuda\n"
