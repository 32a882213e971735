"""Lets flash-linear-attention's kernels be interpreted or compiled without a GPU. Use it in a process of its own."""

import math
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from harness.ops.compiler import MULTIPROCESSORS, SHARED_BYTES
from slimecp.ops import delta_rule
from slimecp.ops.kernels.interpreter import interpret


def import_fla(capability=90):
    """Imports FLA as if that card were present, gives each kernel its largest tiles, and allows the fla back end."""
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    if sys.modules.get("fla", True) is None:
        del sys.modules["fla"]
    card = {"max_shared_mem": SHARED_BYTES[capability], "multiprocessor_count": MULTIPROCESSORS[capability]}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=lambda index: card),
    )
    cuda = {
        "get_device_name": lambda *_: f"sm_{capability}",
        "get_device_capability": lambda *_: divmod(capability, 10),
        "device_count": lambda: 1,
    }
    with patch.object(triton.runtime.driver, "_active", driver), patch.multiple(torch.cuda, **cuda):
        import fla.ops.gated_delta_rule
        import fla.ops.kda  # noqa: F401
        from fla.utils import hardware

    hardware.get_all_max_shared_mem = lambda: [card["max_shared_mem"]]
    for tuner in (Autotuner, *Autotuner.__subclasses__()):
        tuner.run = _run_largest
    resolve = delta_rule.resolve_backend
    delta_rule.resolve_backend = lambda backend, device: backend if backend == "fla" else resolve(backend, device)


def _run_largest(tuner, *args, **kwargs):
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    config = max(
        tuner.prune_configs(kwargs),
        key=lambda c: (math.prod(c.kwargs.values()), c.num_warps, -abs(c.num_stages - 2)),
    )
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


@contextmanager
def interpreting_fla():
    def run(kernel, *args, grid, warmup, **constants):
        interpret(kernel, grid, args, constants)

    def tensor_range(*bounds):  # FLA calls tensor methods on its loop variables
        return (tl.full((), index, tl.int32) for index in range(*bounds)) if _in_kernel() else range(*bounds)

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = tensor_range
        if name in ("fla.ops.common.gate", "fla.ops.kda.gate"):  # the usual one is in assembly
            module.softplus = sys.modules["fla.ops.utils.softplus"].softplus_triton
        if name.startswith("fla.ops.cp."):
            module._check_cp_device = lambda device: None
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    options = type(builder.options)(allowed_dot_input_precisions=precisions)
    with patch.object(JITFunction, "run", run), patch.object(builder, "options", options):
        yield


def _in_kernel():
    return not tl.core.is_builtin(tl.full)
