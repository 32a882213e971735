"""The memory saver, preloaded as an engine's scheduler gets it."""

import os
import subprocess
import sys

import pytest

from harness import null_gpu
from slimecp.cli.doctor import devices
from slimecp.engine.toolchain import memory_saver_variables


def findings():
    (working,) = devices.check_memory_saver()
    devices.memory_saver_variables = dict
    (broken,) = devices.check_memory_saver()
    return working, broken


@pytest.mark.slow
def test_the_doctor_finds_it_working_with_the_engines_variables_and_not_without():
    working, broken = null_gpu.call(findings, variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert (working.status, working.text) == ("ok", "The memory saver of --colocate works")
    assert broken.status == "problem"
    # Whether it gets as far as the second depends on a CUDA runtime among the system's libraries.
    assert "libcudart.so.13" in broken.text or "expandable_segments" in broken.text


STRANDS_A_TENSOR = """
import torch
from torch_memory_saver import torch_memory_saver as saver

with saver.region("weights"):
    layer = torch.nn.Linear(64, 64, device="cuda")
    layer.view, layer.derived = layer.weight.detach().T, layer.weight.detach() + 1
saver.pause("weights")
"""


def release_weights():
    from torch_memory_saver import configure_subprocess

    with configure_subprocess():
        variables = os.environ | memory_saver_variables()
    return subprocess.run(
        [sys.executable, "-c", STRANDS_A_TENSOR], env=variables, capture_output=True, text=True
    ).stderr


@pytest.mark.slow
def test_a_rehearsal_names_a_tensor_that_neither_a_sync_nor_sglang_would_restore():
    named = [line for line in null_gpu.call(release_weights).splitlines() if line.startswith("null GPU")]
    assert named == ["null GPU: no sync restores the released tensor ['derived'] of torch.Size([64, 64])"]
