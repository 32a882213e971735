"""Lets unmodified megatron-core run on a CPU with gloo, by answering its CUDA calls with CPU equivalents.

On a GPU it only keeps Megatron from importing optional packages that we do not use: each call that is redirected below
goes to CUDA there, as Megatron means it to.
"""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from slimecp.system import scoped

# Optional packages that megatron-core imports when it finds them, expecting no failure but ImportError. flash_mla fails
# without libcuda, and deep_ep without a CUDA toolkit or beside another NCCL. The others cost seconds in every rank.
_UNUSED_PACKAGES = ("flash_mla", "flashinfer", "flash_attn", "deep_ep", "cudnn", "cutlass", "quack", "fla", "wandb")


class _IdleStream(torch.cpu.Stream):
    def record_event(self) -> Any:
        return torch.cpu.Event()


@functools.cache
def install() -> None:
    """Call before the first import of megatron."""
    if torch.cuda.is_available():
        _import_megatron_without(_UNUSED_PACKAGES)
        return
    # Megatron's small fused functions would each be compiled by a C++ compiler, which takes longer than they run.
    # On a GPU they become Triton kernels, which pay for themselves.
    torch.compiler.set_stance("force_eager")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"
    # Merely decorating them imports that compiler, which takes seconds in every rank. Megatron's own switch for it can
    # be reached only after the import that decorates them.
    with scoped.attribute(torch, "compile", _uncompiled):
        _import_megatron_without(_UNUSED_PACKAGES)
    _redirect_tensors()
    _redirect_streams()
    _redirect_random_state()


def _import_megatron_without(packages: tuple[str, ...]) -> None:
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import megatron.core.models.gpt.experimental_attention_variant_module_specs  # else loaded by the first config
        import megatron.core.models.hybrid.hybrid_model  # noqa: F401
    finally:
        for name in hidden:
            if name != "flash_mla":
                del sys.modules[name]


def _uncompiled(function: Callable[..., Any] | None = None, **_: Any) -> Callable[..., Any]:
    return function or _uncompiled


def _redirect_tensors() -> None:
    from megatron.core.transformer.moe import token_dispatcher

    type_name = torch.Tensor.type

    def cuda_type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type_name(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    def split_sizes(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
        return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor

    # Parameters and buffers are created with `device=torch.cuda.current_device()`.
    _replace(torch.cuda, current_device=lambda: torch.device("cpu"))
    # torch notes its factory functions on the first use of a device context. Had it noted our wrappers instead,
    # `with torch.device(...)` would stop working for them, and transformers would leave buffers uninitialised.
    with torch.device("meta"):
        torch.empty(0)
    # Pipeline schedules and optimizers write `device="cuda"` literally.
    _replace(torch, tensor=_on_cpu(torch.tensor), zeros=_on_cpu(torch.zeros))
    # Tied embeddings are moved with `.cuda()`; the optimizer sorts parameters by their CUDA type names.
    _replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor, type=cuda_type_name)
    # The expert dispatcher turns its split sizes into numpy only when they come from a GPU.
    _replace(token_dispatcher, maybe_move_tensor_to_cpu=split_sizes)


def _redirect_streams() -> None:
    """Pipeline sends and the expert dispatcher order their work with streams; a CPU is already in order."""
    stream = _IdleStream()
    _replace(
        torch.cuda,
        Stream=_IdleStream,
        stream=torch.cpu.stream,
        current_stream=lambda *_: stream,
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
    )


def _redirect_random_state() -> None:
    """Recomputation saves and restores the device's generator, which here is the CPU's."""
    from megatron.core.tensor_parallel import random

    for module in (torch.cuda, torch.cuda.random):
        _replace(module, get_rng_state=lambda *_, **__: torch.get_rng_state())
    _replace(torch.cuda, manual_seed=torch.default_generator.manual_seed)
    _replace(random, _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state))
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # it warns whenever the CPU generator moves


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
