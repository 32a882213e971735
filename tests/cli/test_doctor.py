import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from slimecp.cli import doctor, main
from slimecp.cli.doctor import devices, installation
from slimecp.ops import self_check


@pytest.fixture
def run(monkeypatch, capsys):
    """The command without its slow imports of the whole stack."""
    monkeypatch.setattr(installation, "stack_imports", lambda on_gpu: {})
    return lambda *flags: (main(["doctor", *flags]), capsys.readouterr().out)


@pytest.mark.slow
def test_this_installation_is_healthy(capsys):
    status, output = main(["doctor"]), capsys.readouterr().out
    assert status == 0, output
    for expected in ("match their pins: torch 2.", "(SGLang) imports", "The triton kernels match", "Problems: 0."):
        assert expected in output


def test_a_wrong_or_missing_version_is_a_problem_but_a_build_tag_is_not(run, monkeypatch):
    real = metadata.version

    def version(name):
        if name == "ray":
            raise metadata.PackageNotFoundError(name)
        return {"sglang": "0.4.0", "torch": real("torch").partition("+")[0] + "+cu130"}.get(name) or real(name)

    monkeypatch.setattr(metadata, "version", version)
    status, output = run("--gdn-backend", "torch")
    assert status == 1
    assert f"sglang is 0.4.0, and the pin is {real('sglang')}" in output
    assert "ray is not installed" in output
    assert "torch is" not in output
    assert "scripts/setup.sh" in output


def test_an_import_that_fails_or_crashes_is_named_with_its_cause():
    statements = {
        "A": "import json",
        "B": "import ctypes; ctypes.CDLL('libabsent.so.1')",
        "C": "import os; os.kill(os.getpid(), 9)",
    }
    good, missing, crashed = installation.check_imports(statements)
    assert [good.status, missing.status, crashed.status] == ["ok", "problem", "problem"]
    assert "libabsent.so.1" in missing.text and "system package" in missing.remedy
    assert "killed by signal 9" in crashed.text


def test_a_broken_torch_is_a_finding_and_not_a_traceback(run, monkeypatch):
    monkeypatch.delattr(doctor, "devices")
    monkeypatch.delitem(sys.modules, devices.__name__)
    monkeypatch.setitem(sys.modules, "torch", None)
    status, output = run()
    assert status == 1
    assert "The devices could not be checked: ModuleNotFoundError" in output


def test_a_kernel_that_gives_wrong_results_is_a_problem(run, monkeypatch):
    def delta_rule(q, k, v, g, beta, layout, backend):
        return v * (q.sum() + k.sum() + g.sum() + beta.sum()) * (1 if backend == "torch" else 1.1)

    monkeypatch.setattr(self_check, "gated_delta_rule", delta_rule)
    status, output = run()
    assert status == 1
    assert "differs from the torch back end" in output


def test_a_gpu_that_torch_cannot_use_is_a_problem(run, monkeypatch):
    monkeypatch.setattr(doctor, "detect_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, output = run("--gdn-backend", "fla")
    assert status == 1
    assert "reports a GPU, but torch cannot use it" in output
    assert "the fla back end needs a GPU" in output


def test_old_and_busy_cards_and_missing_compilers_are_named(monkeypatch, tmp_path):
    cards = [("H100", 9, 79), ("V100", 7, 79), ("B200", 10, 20)]
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(cards),
        "get_device_properties": lambda i: SimpleNamespace(name=cards[i][0], major=cards[i][1], minor=0),
        "get_device_capability": lambda: (10, 0),
        "mem_get_info": lambda i: (cards[i][2] << 30, 80 << 30),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    for name in ("PATH", "CUDA_HOME", "CC"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    _, *findings = devices.check_devices(driver_sees_gpu=True)
    assert [(finding.status, finding.text) for finding in findings] == [
        ("ok", "GPU 0: H100, sm_90, 79 of 80 GiB free"),
        ("problem", "GPU 1: V100, sm_70, 79 of 80 GiB free"),
        ("warning", "GPU 2: B200, sm_100, 20 of 80 GiB free"),
        ("problem", "No C compiler is on PATH"),
        ("problem", f"CUDA_HOME is {tmp_path}, which has no bin/nvcc"),
        ("problem", "The C++ compiler `c++` is not on PATH"),
        ("warning", "On this card SGLang downloads kernels from NVIDIA as it starts"),
    ]


def test_a_small_dev_shm_is_only_a_warning(run, monkeypatch):
    monkeypatch.setattr(installation.shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    status, output = run("--gdn-backend", "torch")
    assert status == 0
    assert "warning  0.1 GiB of shared memory" in output and "--ipc host" in output
