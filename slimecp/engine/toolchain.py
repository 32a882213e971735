"""What an engine needs on a GPU: compilers, as SGLang and FlashInfer build kernels at first use, and a runtime."""

import os
import shutil
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata


@dataclass(frozen=True)
class MissingTool:
    problem: str
    remedy: str


def engine_path() -> str:
    """PATH with this environment's programs, `ninja` among them, whether or not it was activated."""
    return os.pathsep.join(dict.fromkeys([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def memory_saver_variables() -> dict[str, str]:
    """What a process needs of this node's variables to run with torch_memory_saver preloaded."""
    # The saver is loaded before torch, and has no RPATH by which to find the CUDA runtime that torch is pinned to.
    runtime = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/lib")
    variables = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, (str(runtime), os.environ.get("LD_LIBRARY_PATH"))))}
    # It refuses expandable segments, which long-context jobs often set for the trainer.
    for key in {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"} & os.environ.keys():
        variables[key] = os.environ[key].replace("expandable_segments:True", "expandable_segments:False")
    return variables


def missing_tools(environment: Mapping[str, str]) -> Iterator[MissingTool]:
    """Looks where deep_gemm and FlashInfer do. Without a toolkit the former fails a bare assertion at import."""
    path = environment["PATH"]
    install = "install the CUDA 13 toolkit, and set CUDA_HOME to its folder or put its nvcc on PATH"
    if variable := next(filter(environment.get, ("CUDA_HOME", "CUDA_PATH")), None):
        if not shutil.which(f"{environment[variable]}/bin/nvcc"):
            yield MissingTool(f"{variable} is {environment[variable]}, which has no bin/nvcc", install)
    elif not (shutil.which("nvcc", path=path) or shutil.which("/usr/local/cuda/bin/nvcc")):
        yield MissingTool("No CUDA toolkit was found", install)
    compiler, *_ = environment.get("CXX", "").split() or ["c++"]
    if not shutil.which(compiler, path=path):
        yield MissingTool(f"The C++ compiler `{compiler}` is not on PATH", "install g++, or set CXX")
    if not shutil.which("ninja", path=path):
        yield MissingTool("`ninja` is not on PATH", "install the `ninja` package into slimecp's environment")
