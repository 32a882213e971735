"""Python loads this in every process on the null GPU. It takes out the compilers that run at a kernel's first use.

Those that need nvcc or a real driver always go. Triton goes unless NULL_GPU_COMPILES is 1: its kernels' arguments and
grids are then still checked, and their launches counted. It also gives SGLang the few values that it needs from the
card. Each change is made when its module is imported.
"""

import ctypes
import gc
import importlib.util
import os
import sys
import types


class _Absent:
    """A compiled module, or one of its kernels."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, _):
        return self

    def __call__(self, *_, **__):
        return None


def _build_nothing(*_, **__):
    return _Absent()


class _CuteCompiler(_Absent):
    __call__ = _build_nothing


class _UncompiledKernel(_Absent):
    _launch = ctypes.CDLL(None).cuLaunchKernel

    def __init__(self, name, threads):
        self.name, self._threads = name, threads

    def run(self, x, y, z, *arguments):
        for argument in arguments:
            if getattr(argument, "is_cpu", False) and argument.numel() and not argument.is_pinned():
                raise ValueError(f"{self.name} was given a tensor in host memory")
        if x and y and z and self._launch(None, int(x), int(y), int(z), self._threads, 1, 1, 0):
            raise RuntimeError(f"no card can launch {self.name} with the grid {x} x {y} x {z}")


def _triton_jit(module):
    def skip_compiling(function, key, signature, device, constants, options, *_):
        kernel = function.device_caches[device][0][key] = _UncompiledKernel(function.__name__, 32 * options.num_warps)
        return kernel

    module.JITFunction._do_compile = skip_compiling


def _triton_autotuner(module):
    module.Autotuner._bench = lambda *_, **__: [1.0] * 3  # no launch takes any time, so the first setting wins


def _flashinfer(module):
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and "build_and_load" in vars(kind):
            kind.build_and_load = _build_nothing


def _blackwell_experts(module):
    """These kernels are a download. SGLang gives them the tensor for their result."""
    kernels = types.SimpleNamespace(trtllm_fp8_block_scale_moe=lambda *_: [None])
    module.get_trtllm_moe_sm100_module = lambda: kernels


def _deep_gemm(module):
    """It compiles each kernel with nvcc. Scales are still packed, by its own version in torch."""
    for name in [name for name in vars(module) if "_gemm_" in name]:
        setattr(module, name, _Absent())
    layout = module.utils.layout
    layout.get_mn_major_tma_aligned_packed_ue8m0_tensor = layout._pack_fp32_into_ue8m0_fallback


def _packed_scales(module):
    """As it unpacks them for a checksum, SGLang asserts what their values are."""
    module.inverse_transform_scale_ue8m0 = lambda packed, mn: packed[..., ::128, :].repeat_interleave(4, -1).float()


def _cache_scales(module):
    """SGLang reads from the card whether the checkpoint had scales for keys and values. Ours has none."""

    def take_ones(_, layer):
        if layer.k_scale_float is not None:
            print("null GPU: the cache's scales are read again, though a release loses them", file=sys.stderr)
        layer.k_scale_float = layer.v_scale_float = 1.0

    module.BaseKVCacheMethod.process_weights_after_loading = take_ones


def _memory_saver(module):
    """A release of the weights empties every tensor that was made with the model. Only its state is ever restored."""
    pause, find = module.TorchMemorySaver.pause, ctypes.CDLL(None).cuMemGetAddressRange_v2

    def is_mapped(tensor):
        return not find(None, None, ctypes.c_void_p(tensor.data_ptr()))

    def pause_and_check(saver, tag=None):
        if tag != "weights":
            return pause(saver, tag)
        torch = module.torch
        gc.unfreeze()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cuda and is_mapped(each)]
        models = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
        state = [each for model in models for each in (*model.parameters(False), *model.buffers(False))]
        restored = {each.untyped_storage().data_ptr() for each in state}
        pause(saver, tag)
        for tensor in tensors:
            if not is_mapped(tensor) and tensor.untyped_storage().data_ptr() not in restored:
                names = [name for model in models for name, value in vars(model).items() if value is tensor]
                print(f"null GPU: no sync restores the released tensor {names} of {tensor.shape}", file=sys.stderr)
        return None

    module.TorchMemorySaver.pause = pause_and_check


def _expert_locations(module):
    """SGLang reads from the card where each expert lies. Zeros would have it load every one into every place."""
    module.ExpertLocationMetadata.logical_to_all_physical = lambda self, layer, expert, *_: [expert]


def _gdn_prefill(module):
    """SGLang reads a batch's lengths back from the card, to plan which states it keeps. The host has them too."""
    plan = module.maybe_build_flashinfer_checkpoint_plan
    on_the_host = {
        "extend_seq_lens": "extend_seq_lens_cpu",
        "extend_prefix_lens": "extend_prefix_lens_cpu",
        "mamba_track_mask": "mamba_prefill_track_mask_cpu",
        "mamba_track_seqlens": "mamba_track_seqlens_cpu",
    }

    def plan_from_the_host(batch, *rest):
        lengths = {name: module.torch.tensor(getattr(batch, copy) or []) for name, copy in on_the_host.items()}
        plan(types.SimpleNamespace(**lengths), *rest)

    module.maybe_build_flashinfer_checkpoint_plan = plan_from_the_host


def _gdn_chunks(module):
    """Its Triton kernels, which Blackwell takes, count a batch's chunks on the card. Each request gets one."""
    module.prepare_chunk_indices = lambda bounds, _: bounds.new_zeros((len(bounds) - 1, 2))


def _accepted_guesses(module):
    """A request would never advance if it took no token from a pass. It takes two: a guess and the policy's own."""
    resolve = module.SchedulerBatchResultProcessor._resolve_spec_v2_tokens

    def accept_one_guess(processor, result, batch):
        result.accept_lens.fill_(2)
        return resolve(processor, result, batch)

    module.SchedulerBatchResultProcessor._resolve_spec_v2_tokens = accept_one_guess


def _lengths_after_guesses(module):
    """They are read back from the card. The host's own are at most a pass behind."""
    resolve = module.FutureMap.resolve_seq_lens_cpu

    def from_the_host(futures, batch, *rest, **named):
        resolve(futures, batch, *rest, **named)
        if batch.spec_info is not None and batch.seq_lens_cpu is not None and not batch.seq_lens_cpu.any():
            batch.seq_lens_cpu = module.torch.tensor([request.kv.kv_committed_len for request in batch.reqs])
            batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())

    module.FutureMap.resolve_seq_lens_cpu = from_the_host


def _prefill_graphs(module):
    """It asks through cuda-python, which has a CUDA runtime of its own inside."""

    def is_capturing(stream):
        with module.torch.cuda.stream(stream):
            return module.torch.cuda.is_current_stream_capturing()

    module._is_stream_capturing = is_capturing


def _only_qwens_processor(module):
    """It only saves time. Each of the others imports its model."""
    module.pkgutil = types.SimpleNamespace(iter_modules=lambda _, prefix: [(None, f"{prefix}qwen_vl", False)])


def _forked_detokenizer(module):
    """It only saves time. The schedulers are spawned as in a job, but the detokenizer never meets the card."""
    spawning, forking = module.mp, module.mp.get_context("fork")

    def process(target, **options):
        return (forking if "detokenizer" in target.__name__ else spawning).Process(target=target, **options)

    module.mp = types.SimpleNamespace(**vars(spawning) | {"Process": process})


_CHANGES = {
    "sglang.srt.managers.scheduler_components.batch_result_processor": _accepted_guesses,
    "sglang.srt.managers.overlap_utils": _lengths_after_guesses,
    "sglang.srt.entrypoints.engine": _forked_detokenizer,
    "sglang": lambda _: gc.set_threshold(200_000),  # collections during its imports take seconds
    "sglang.srt.eplb.expert_location": _expert_locations,
    "sglang.srt.layers.attention.linear.kernels.gdn_flashinfer": _gdn_prefill,
    "sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.breakable_cuda_graph": _prefill_graphs,
    "sglang.srt.managers.multimodal_processor": _only_qwens_processor,
    "torch_memory_saver.entrypoint": _memory_saver,
    "triton.runtime.autotuner": _triton_autotuner,
    "flashinfer.jit.core": _flashinfer,
    "flashinfer.fused_moe.core": _blackwell_experts,
    "deep_gemm": _deep_gemm,
    "sglang.kernels.ops.attention.fla.index": _gdn_chunks,
    "sglang.srt.layers.quantization.kv_cache": _cache_scales,
    "sglang.srt.utils.weight_checker_comparator": _packed_scales,
    "sglang.kernels.jit.utils.compile.loader": lambda module: setattr(module, "load_jit", _build_nothing),
    "cutlass.cute": lambda module: setattr(module, "compile", _CuteCompiler()),
    "flash_attn.cute.interface": lambda module: setattr(module, "to_cute_tensor", _Absent()),
}
if os.environ.get("NULL_GPU_COMPILES") != "1":
    _CHANGES["triton.runtime.jit"] = _triton_jit


class _ChangeOnImport:
    def __init__(self):
        self._searching = set()

    def find_spec(self, name, *_):
        if name not in _CHANGES or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec:
            load = spec.loader.exec_module

            def load_and_change(module):
                load(module)
                _CHANGES[name](module)

            spec.loader.exec_module = load_and_change
        return spec


sys.meta_path.insert(0, _ChangeOnImport())
