"""What a step asks of the host: launches, and compilations."""

import sys

import pytest

from harness import null_gpu
from harness.launchers import launcher_flags
from harness.null_gpu import probes
from slimecp.config import parse_config

FIRST_STEP = [[131_072], [8192] * 16, [3000]]
LATER_STEP = [[1], [2, 17, 999], [100_003, 5, 7777], [4097] * 31, [16] * 700, [65_536, 65_535], [12_288], [513]]


def compiled_forms():
    from triton.runtime.jit import JITFunction

    modules = [module for name, module in sys.modules.items() if name.startswith("slimecp.ops.kernels.")]
    kernels = {
        each.__name__: each for module in modules for each in vars(module).values() if isinstance(each, JITFunction)
    }
    return {
        (name, key) for name, kernel in kernels.items() for cache, *_ in kernel.device_caches.values() for key in cache
    }


def two_steps_and_more(config, number):
    import torch

    from harness.null_gpu import rank

    actor = rank.start_rank(config, number)
    torch.compiler.set_stance("fail_on_recompile")  # which the first call of a compiled function is too

    def launches(*micro_batches):
        before = probes.counts()
        actor.train(0, (rank.step_of(*micro_batches),))
        return (probes.counts() - before).launches

    launches(*FIRST_STEP)
    first = compiled_forms()
    launches(*LATER_STEP)
    full = [8192] * 16
    later, two = compiled_forms(), launches(full, full)
    return first, later, [launches(full, full, each) - two for each in (full, [131_072])]


@pytest.mark.slow
def test_a_micro_batch_takes_few_launches_and_no_length_compiles_anything_again(tmp_path):
    config = parse_config(launcher_flags("run-qwen3.5-27B-128k.sh", tmp_path, draft=False), "plan")
    first, later, launches = null_gpu.call(two_steps_and_more, config, 13, compile_kernels=False)
    assert {"stream_norm_bwd_kernel", "rotary_bwd_kernel", "scan_bwd_kernel"} <= {name for name, _ in first}
    assert later == first
    assert 1000 < min(launches) <= max(launches) <= 2500, launches
