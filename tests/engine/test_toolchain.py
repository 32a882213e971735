"""What an engine needs on a GPU is looked for as SGLang's libraries look for it, before anything is launched."""

import shutil
from dataclasses import replace

import pytest

from slimecp.engine.toolchain import engine_path, missing_tools
from slimecp.errors import UsageError
from tests.engine.setups import job_config, local_engine, shapes_only


def programs(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).touch(mode=0o755)
    return str(folder)


def problems(**environment):
    return [tool.problem for tool in missing_tools(environment)]


def test_each_missing_tool_is_named(tmp_path):
    path = programs(tmp_path / "bin", "nvcc", "c++", "ninja")
    assert problems(PATH=path) == problems(PATH=path, CUDA_HOME=str(tmp_path)) == []
    assert problems(PATH=path, CUDA_PATH="/nowhere") == ["CUDA_PATH is /nowhere, which has no bin/nvcc"]
    assert problems(PATH=path, CXX="g++-99 -pipe") == ["The C++ compiler `g++-99` is not on PATH"]
    assert problems(PATH=programs(tmp_path / "few", "nvcc", "c++")) == ["`ninja` is not on PATH"]


def test_the_environments_own_ninja_is_found_without_activation(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("ninja", path=engine_path())


def test_a_gpu_engine_is_refused_before_its_launch(monkeypatch, tmp_path):
    config = job_config(shapes_only(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    local_engine(config, tmp_path)  # a CPU needs no compiler
    with pytest.raises(UsageError, match=r"on the node 127.0.0.1:\n  - CUDA_HOME is .*install the CUDA 13 toolkit"):
        local_engine(replace(config, device="cuda"), tmp_path)
