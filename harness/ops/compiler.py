"""Compiles the kernels that some code would launch, for a card that need not be present."""

import math
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from slimecp import ops
from slimecp.ops.kernels import interpreter, launch

MULTIPROCESSORS = {80: 108, 89: 142, 90: 132, 100: 148}
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Launch:
    name: str
    programs: int
    warps: int
    registers: int  # per thread
    stack_bytes: int  # per thread: spilled registers
    shared_bytes: int
    tensor_memory_columns: int
    products: int  # matrix products in the source
    scalar_products: int  # those that did not become tensor-core instructions
    binary: object = field(repr=False)


def describe(binary, grid):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    # A product that stays on the scalar units keeps a blocked layout.
    scalar = re.findall(r" tt\.dot .*-> tensor<[^>]*#blocked", binary.asm["ttgir"])
    meta = binary.metadata
    products = binary.asm["ttir"].count(" tt.dot ")
    return Launch(
        meta.name,
        math.prod(grid),
        meta.num_warps,
        registers,
        stack,
        meta.shared,
        meta.tmem_size or 0,
        products,
        len(scalar),
        binary,
    )


@contextmanager
def compiling(capability):
    """Inside, every Triton launch is compiled instead of run. Yields the list of launches."""
    launches, run = [], JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, *args, grid, warmup, **constants):
        binary = run(kernel, *args, grid=grid, warmup=True, **constants)
        if callable(grid):
            grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | constants)
        launches.append(describe(binary, grid))

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "run", compile_only),
        patch.object(launch, "H100", launch.Card(capability, MULTIPROCESSORS[capability])),
        patch.object(launch, "is_traced", lambda tensor: False),
        patch.object(interpreter, "interpret", lambda kernel, grid, args, constants: kernel[grid](*args, **constants)),
    ):
        yield launches


@contextmanager
def one_rank_of(cp_size, rank=0):
    """A process group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=rank, world_size=cp_size, store=FakeStore())
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def run_layer_ops(layout, key_heads=4, value_heads=12, dim=128, dtype=torch.bfloat16, device="meta", backend="triton"):
    """Forward and backward of the three ops of a layer, wired as in the model."""

    def leaf(*shape, dtype=dtype):
        return torch.zeros(*shape, dtype=dtype, device=device, requires_grad=True)

    sizes = [key_heads * dim, key_heads * dim, value_heads * dim]
    widths = [sum(sizes), value_heads * dim, value_heads, value_heads]
    qkv, z, b, a = leaf(layout.local_tokens, sum(widths)).split(widths, dim=1)
    mixed = ops.causal_conv1d(qkv, leaf(sum(sizes), 4), layout, backend)
    q, k, v = (x.unflatten(1, (-1, dim)) for x in mixed.split(sizes, dim=1))
    out = ops.gated_delta_rule(q, k, v, -a.float().exp(), b.sigmoid(), layout, backend)
    out = ops.gated_rms_norm(out, z.view(out.shape), leaf(dim, dtype=torch.float32), 1e-6, backend)
    out.backward(torch.zeros_like(out))
