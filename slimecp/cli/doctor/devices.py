"""Checks of the GPUs, and of the kernels that a job would run on them."""

import importlib.util
import os
import shutil
from collections.abc import Iterator

import psutil
import torch

from slimecp.cli.doctor.finding import Finding
from slimecp.cli.doctor.installation import check_in_python
from slimecp.engine.toolchain import engine_path, memory_saver_variables, missing_tools
from slimecp.ops import check_backend, resolve_backend
from slimecp.ops.attention.choice import choose_kernel
from slimecp.ops.attention.torch_kernels import CudaEfficient

type _Heads = tuple[int, int, int, int, int]  # key heads, value heads, key size, value size, convolution width

_GPU_HEADS = (4, 12, 128, 128, 4)  # one rank of Qwen3.5-27B at TP4
_INTERPRETED_HEADS = (1, 2, 32, 32, 4)
_ATTENTION_HEADS, _ATTENTION_HEAD_SIZE = 6, 256
_GIB = 2**30
_RELEASE_AND_RESUME = """
import torch
from torch_memory_saver import torch_memory_saver as saver

with saver.region():
    weights = torch.zeros(1 << 20, device="cuda")
graph = torch.cuda.CUDAGraph()
with saver.cuda_graph(graph):
    result = weights + 1
saver.pause()
saver.resume()
graph.replay()
torch.cuda.synchronize()
"""


def check_devices(driver_sees_gpu: bool) -> Iterator[Finding]:
    host = f"{len(os.sched_getaffinity(0))} CPU cores, {psutil.virtual_memory().total / _GIB:.0f} GiB of memory"
    if torch.cuda.is_available():
        yield Finding("ok", f"{host}, CUDA {torch.version.cuda}")
        yield from map(_check_gpu, range(torch.cuda.device_count()))
        yield from _check_compilers()
        yield from _check_downloads()
    elif driver_sees_gpu:
        remedy = f"install a driver for CUDA {torch.version.cuda} (`nvidia-smi` shows the highest it supports)"
        text = "The NVIDIA driver reports a GPU, but torch cannot use it"
        yield Finding("problem", text, remedy if torch.version.cuda else "install torch's CUDA build")
    else:
        yield Finding("ok", f"No GPU is visible, so jobs run on the CPU in float32: {host}")


def check_memory_saver() -> Iterator[Finding]:
    """SGLang starts the schedulers of a colocated engine with it preloaded."""
    if not torch.cuda.is_available():
        return
    from torch_memory_saver import configure_subprocess

    with configure_subprocess():
        finding = check_in_python(
            "The memory saver of --colocate", "work", _RELEASE_AND_RESUME, memory_saver_variables()
        )
    yield finding


def check_kernels(requested: str) -> Iterator[Finding]:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    try:
        backend = resolve_backend(requested, device)
    except RuntimeError as error:
        yield Finding("problem", str(error), "use --gdn-backend auto, or on a GPU install slimecp's `fla` extra")
        return
    yield Finding("ok", f"--gdn-backend {requested} runs GDN layers on the {backend} back end")
    if not on_gpu and requested != "torch":
        yield _self_check("triton", _INTERPRETED_HEADS, dtype, device, "in Triton's interpreter")
    for index in range(torch.cuda.device_count() if on_gpu and backend != "torch" else 0):
        with torch.cuda.device(index):
            yield _self_check(backend, _GPU_HEADS, dtype, f"cuda:{index}", f"on GPU {index}")
    q = torch.empty(1, _ATTENTION_HEADS, _ATTENTION_HEAD_SIZE, dtype=dtype, device=device)
    kernel = choose_kernel(q, q[:, :1])
    text = f"Full attention runs on {type(kernel).__name__}"
    if isinstance(kernel, CudaEfficient):
        yield Finding("warning", f"{text}: no flash kernel works here", "install a flash-attn build for this card")
    else:
        yield Finding("ok", text)


def _check_gpu(index: int) -> Finding:
    card = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    text = f"GPU {index}: {card.name}, sm_{card.major}{card.minor}, {free / _GIB:.0f} of {total / _GIB:.0f} GiB free"
    if card.major < 8:
        return Finding("problem", text, "bf16 and the kernels need sm_80 (A100) or newer")
    if free < 0.9 * total:
        return Finding("warning", text, "a job expects the whole card; `nvidia-smi` lists what else is using it")
    return Finding("ok", text)


def _check_compilers() -> Iterator[Finding]:
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        yield Finding("problem", "No C compiler is on PATH", "Triton builds its launchers with one; install gcc")
    missing = list(missing_tools(os.environ | {"PATH": engine_path()}))
    for tool in missing:
        yield Finding("problem", tool.problem, f"SGLang compiles kernels as it starts; {tool.remedy}")
    if not missing:
        yield Finding("ok", "SGLang has nvcc, a C++ compiler and ninja")


def _check_downloads() -> Iterator[Finding]:
    """On sm_100 and sm_103, SGLang's default attention is FlashInfer's binary kernels, which its wheel lacks."""
    provided = os.environ.get("FLASHINFER_CUBIN_DIR") or importlib.util.find_spec("flashinfer_cubin")
    if torch.cuda.get_device_capability()[0] == 10 and not provided:
        remedy = (
            "for nodes without internet, set FLASHINFER_CUBIN_DIR to a folder that they see, "
            "and fill it once with `flashinfer download-cubin`"
        )
        yield Finding("warning", "On this card SGLang downloads kernels from NVIDIA as it starts", remedy)


def _self_check(backend: str, heads: _Heads, dtype: torch.dtype, device: str, where: str) -> Finding:
    try:
        check_backend(backend, *heads, dtype, device)
    except RuntimeError as error:  # its message says what to try instead
        return Finding("problem", str(error))
    return Finding("ok", f"The {backend} kernels match the torch back end {where}, forward and backward")
