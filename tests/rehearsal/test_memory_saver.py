"""`slimecp doctor` tries the memory saver as an engine's scheduler gets it."""

import pytest

from harness import null_gpu
from slimecp.cli.doctor import devices


def findings():
    (working,) = devices.check_memory_saver()
    devices.memory_saver_variables = dict
    (broken,) = devices.check_memory_saver()
    return working, broken


@pytest.mark.slow
def test_the_saver_works_with_the_engines_variables_and_is_a_problem_without():
    working, broken = null_gpu.call(findings, variables={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert (working.status, working.text) == ("ok", "The memory saver of --colocate works")
    assert broken.status == "problem"
    # Whether it gets as far as the second depends on a CUDA runtime among the system's libraries.
    assert "libcudart.so.13" in broken.text or "expandable_segments" in broken.text
