"""The direct launch of a compiled kernel must pick, and be given, what Triton's own path would."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from slimecp.ops.kernels.binaries import Binaries


def kernel(x, stride: tl.constexpr, count, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr = 4):
    pass


@pytest.fixture
def launches():
    """Each is the compiled form's key, the grid, the stream and the arguments, with tensors as addresses."""
    seen = []

    def compile_nothing(function, key, signature, device, *_):
        def run(x, y, z, stream, *rest):
            seen.append(
                (key, (x, y, z), stream, [each.data_ptr() if torch.is_tensor(each) else each for each in rest[5:]])
            )

        compiled = SimpleNamespace(run=run, function=0, packed_metadata=(), launch_metadata=lambda *_: None)
        return function.device_caches[device][0].setdefault(key, compiled)

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 7,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "_do_compile", compile_nothing),
    ):
        yield seen


def test_direct_launches_are_tritons(launches):
    jitted, x = triton.jit(kernel), torch.zeros(64)
    tensors, counts = (x, x[1:], x[4:], x.bfloat16()), (1, 16, 17, 48, 33, 2**31 - 16, 2**31, -16)
    calls = [((each, 8, count, 0.5), {"ROWS": 2}) for each in tensors for count in counts]
    calls += [((x, 9, 16, 0.5), {"ROWS": 2}), ((x, 8, 16, 0.25), {"ROWS": 2}), ((x, 8, 16, 1), {"ROWS": 2})]
    calls += [
        ((x, 8, 16, 0.5), options)
        for options in ({"ROWS": 2, "num_warps": 8}, {"COLUMNS": 2, "ROWS": 4}, {"ROWS": 2, "COLUMNS": 4})
    ]
    for args, constants in calls * 2:
        jitted[3, 2](*args, **constants)
    expected, binaries = launches.copy(), Binaries(jitted)
    launches.clear()
    for args, constants in calls:
        binaries.launch(0, (3, 2), args, constants)
    with patch.object(JITFunction, "run", None):
        for args, constants in calls:
            binaries.launch(0, (3, 2), args, constants)
    assert launches == expected


def test_a_variable_given_by_name_is_refused(launches):
    with pytest.raises(TypeError, match="eps by position"):
        Binaries(triton.jit(kernel)).launch(0, (1,), (torch.zeros(4), 8, 16), {"eps": 0.5, "ROWS": 2})
