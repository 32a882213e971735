"""What SGLang's CUDA build needs to serve on a CPU. Only the process of a CPU engine calls `install`.

What both devices need is in `slimecp.engine.server_main` and `slimecp.engine.command`.
"""

import ctypes
import importlib.util
import multiprocessing
import os
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from slimecp.cpu import draft_kernels, sglang_kernels
from slimecp.cpu.sglang_attention import cached_attention
from slimecp.cpu.sglang_draft import decode_with_drafts
from slimecp.cpu.sglang_families import MODEL_FILES, SHIMS
from slimecp.cpu.sglang_fp8 import serve_block_fp8


def install(model_type: str = "") -> None:
    """Call before anything imports SGLang, and after `hide_megatron`. The process can then serve that family."""
    # Selects SGLang's CPU code paths. Its GPU paths are the default.
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
    # A few small functions go through torch.compile, which needs a C++ compiler and tens of seconds. A GPU
    # node is checked for its compilers.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # Tensor parallelism would load NCCL, whose library needs the CUDA driver, which a GPU node has.
    os.environ["SGLANG_NCCL_SO_PATH"] = "none"
    # Without a core list per rank, SGLang allows one rank per NUMA node. It pins threads only when AMX is in use.
    # On GPUs it gives each rank a card instead, and does not read this.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(["0"] * 256)
    # Qwen3-Next and the release of memory ask for "the device", which in a CUDA build of torch is always CUDA.
    # On a GPU that is the right answer.
    torch.get_device_module = lambda device=None: torch.cpu  # type: ignore[assignment]
    _replace_compiled_kernels()
    _skip_other_models(model_type)
    _replace_triton_kernels()
    _allow_expert_parallelism()
    serve_block_fp8()
    for shim in SHIMS.get(model_type, ()):
        shim()
    _unpin_routed_experts()
    _batch_attention()
    _speed_up_sampling()
    decode_with_drafts()
    _return_freed_memory()
    _sleep_while_paused()
    _fork_workers()


class _AbsentKernels(types.ModuleType):
    """A package in which every name can be imported, but only the ones we supply can be called."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__path__ = []

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(f"{self.__name__}.{name} needs a GPU")

        return absent


def _replace_compiled_kernels() -> None:
    # The real package cannot be imported without the CUDA driver, and holds no CPU kernels. A GPU uses it as is.
    for name in ("sgl_kernel", "sgl_kernel.kvcacheio", "sgl_kernel.mamba"):
        sys.modules[name] = _AbsentKernels(name)
    for kernel in sglang_kernels.COMPILED_KERNELS:
        for namespace in (torch.ops.sgl_kernel, sys.modules["sgl_kernel.mamba"]):
            setattr(namespace, kernel.__name__, kernel)
    vars(sys.modules["sgl_kernel"]).update({kernel.__name__: kernel for kernel in draft_kernels.COMPILED_KERNELS})


def _skip_other_models(model_type: str) -> None:
    # SGLang imports every model it knows, several hundred modules, which would dominate a small job's start.
    # A GPU job's start is long anyway, and its draft model may be of any kind.
    spec = importlib.util.find_spec("sglang")
    assert spec is not None and spec.submodule_search_locations
    folder = os.path.join(spec.submodule_search_locations[0], "srt", "models")
    own, modules = MODEL_FILES.get(model_type, model_type), (module.name for module in pkgutil.iter_modules([folder]))
    others = {name for name in modules if not own.startswith(name.removesuffix("_mtp").removesuffix("_nextn"))}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(sorted(others))

    from sglang.srt.managers import multimodal_processor

    def import_qwen_processor(*_: Any, **__: Any) -> None:
        from sglang.srt.multimodal.processors.qwen_vl import QwenVLImageProcessor

        multimodal_processor.PROCESSOR_MAPPING.update(dict.fromkeys(QwenVLImageProcessor.models, QwenVLImageProcessor))

    multimodal_processor.import_processors = import_qwen_processor


def _replace_triton_kernels() -> None:
    # On a CPU without AMX these three still launch Triton kernels, which a GPU can run.
    from sglang.kernels.ops.attention.fla import fused_norm_gate, layernorm_gated
    from sglang.kernels.ops.elementwise import elementwise

    def gated_norm(self: Any, x: Tensor, gate: Tensor) -> Tensor:
        sglang_kernels.require("the gated norm's activation", self.activation, *sglang_kernels.SILU, "sigmoid")
        sglang_kernels.require("the gated norm's norm_before_gate", vars(self).get("norm_before_gate", True), True)
        sglang_kernels.require("the gated norm's group_size", vars(self).get("group_size"), None)
        return sglang_kernels.fused_rmsnorm_gated_cpu(x, self.weight, gate, self.eps, self.activation)

    layernorm_gated.RMSNorm.forward = gated_norm
    fused_norm_gate.FusedRMSNormGated.forward = gated_norm
    elementwise.fused_gate_sigmoid_mul_add = sglang_kernels.fused_gate_sigmoid_mul_add


def _allow_expert_parallelism() -> None:
    # The CPU version fails on the index -1, which marks an expert that another rank holds. GPU kernels skip it.
    from sglang.srt.layers.moe import fused_moe_native

    def forward(layer: Any, x: Tensor, routing: Any, options: Any) -> Tensor:
        return sglang_kernels.local_experts(
            x, layer.w13_weight, layer.w2_weight, routing.topk_ids, routing.topk_weights, options
        )

    fused_moe_native.moe_forward_native = forward


def _unpin_routed_experts() -> None:
    # The buffer behind --enable-return-routed-experts would be registered with CUDA. Beside a GPU it is, and the plan
    # says how much host memory that takes.
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)


def _batch_attention() -> None:
    # The GPU back ends take a whole batch at once already.
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    def require_plain(sliding_window_size: int | None, is_cross_attn: bool, **_: Any) -> None:
        sglang_kernels.require("attention's window", sliding_window_size, None)
        sglang_kernels.require("attention's is_cross_attn", is_cross_attn, False)

    def extend(_: Any, *tensors: Any, scaling: float, causal: bool, **options: Any) -> None:
        sglang_kernels.require("attention's causal", causal, True)
        require_plain(**options)
        query, output, keys, values, table, rows, lengths, _prefix_lengths, query_lengths, _encoder_lengths = tensors
        cached_attention(query, output, keys, values, table, rows, lengths, query_lengths, scaling)

    def decode(_: Any, *tensors: Any, scaling: float, **options: Any) -> None:
        require_plain(**options)
        query, output, keys, values, table, rows, lengths, _encoder_lengths = tensors
        cached_attention(query, output, keys, values, table, rows, lengths, torch.ones_like(lengths), scaling)

    TorchNativeAttnBackend._run_sdpa_forward_extend = extend
    TorchNativeAttnBackend._run_sdpa_forward_decode = decode


def _speed_up_sampling() -> None:
    # torch.multinomial draws a random number for every word of the vocabulary. One per request is enough. A GPU draws
    # them all at once.
    from sglang.srt.layers import sampler

    def sample(probs: Tensor, sampling_seed: None = None, positions: Tensor | None = None) -> Tensor:
        bounds = probs.cumsum(-1, dtype=torch.float64)
        draws = bounds[:, -1:] * (1 - torch.rand(len(probs), 1, dtype=torch.float64))  # above 0, at most the total
        return torch.searchsorted(bounds, draws, out_int32=True).view(-1)

    sampler.sampling_from_probs_torch = sample


def _return_freed_memory() -> None:
    # Tensors of ever new sizes fragment glibc's heap, by half a MiB a rollout even for a tiny model. A flush is when a
    # GPU engine empties its allocator's cache; its tensors are not on that heap.
    from sglang.srt.platforms import current_platform

    empty_cache, trim = current_platform.empty_cache, ctypes.CDLL(None).malloc_trim

    def empty_cache_and_trim() -> None:
        empty_cache()
        trim(0)

    current_platform.empty_cache = empty_cache_and_trim


def _sleep_while_paused() -> None:
    # A paused scheduler spins, even with --sleep-on-idle, and takes a core from the trainer and the weight sync.
    # On GPUs a scheduler has a core of its own, and is paused only during a sync: it waits for a training turn idle.
    from sglang.srt.managers.scheduler import Scheduler

    record_state = Scheduler._record_scheduler_state_for_paused_engine

    def record_state_and_sleep(self: Any) -> None:
        record_state(self)
        self.maybe_sleep_on_idle()

    Scheduler._record_scheduler_state_for_paused_engine = record_state_and_sleep


def _fork_workers() -> None:
    # SGLang spawns its workers for CUDA's sake. Forked ones inherit all of the above, and skip importing it again.
    # So on GPUs a scheduler has nothing that `server_main.main` did, but only what importing that module does.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force=False: None  # type: ignore[assignment]
