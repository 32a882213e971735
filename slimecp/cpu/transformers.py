"""Lets transformers run hybrid models on a CPU when flash-linear-attention is installed."""

import functools
import importlib
import sys


@functools.cache
def use_torch_kernels() -> None:
    """transformers would pick FLA's GPU kernels. It decides when these modules are first imported.

    A job on GPUs never runs transformers' models. Whatever does run them uses the CPU, and calls this on any machine.
    """
    loaded = {name: module for name, module in sys.modules.items() if name.split(".")[0] == "fla"}
    sys.modules.update(dict.fromkeys(["fla", *loaded]))  # type: ignore[arg-type]
    try:
        for family in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "kimi_linear"):
            importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    finally:
        del sys.modules["fla"]
        sys.modules.update(loaded)
