"""Which tensors are in block FP8 and with what scales: in a folder, or in a job's engines."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from slimecp.blocks.fp8 import BLOCK, SCALE_SUFFIX, is_usually_quantised, scale_shape
from slimecp.config import Config
from slimecp.config.architecture import read_config_json
from slimecp.config.fp8 import EngineSplit, has_fp8_weights
from slimecp.config.passthrough import passthrough_attributes
from slimecp.ops.fp8 import CODES, Scales, pack_exponents, quantise
from slimecp.weights.hf_folder import plain_name, read_headers, with_scales

_BLACKWELL = 10  # the first number of its compute capability
_EXCHANGES_WITH_DEEPGEMM = ("deepep", "mooncake", "nixl")


@dataclass(frozen=True)
class Packing:
    """Where DeepGEMM multiplies on Blackwell, SGLang packs the scales as it starts, and takes no others afterwards."""

    split: EngineSplit
    experts: bool  # the routed experts' too


@dataclass(frozen=True)
class Fp8Format:
    tensors: frozenset[str] | None = None  # by their plain names; None for the usual ones
    scales: Scales = "float32"
    packing: Packing | None = None
    backend: str = "auto"

    def quantises(self, name: str) -> bool:
        return is_usually_quantised(name) if self.tensors is None else plain_name(name) in self.tensors

    def packs(self, name: str) -> bool:
        return self.packing is not None and (self.packing.experts or ".experts." not in name)

    def scales_of(self, name: str) -> Scales:
        return "power_of_two" if self.packs(name) else self.scales

    def quantised(self, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
        """Codes and unpacked scales, of a matrix or of a stack of experts' matrices."""
        if values.ndim == 3 and values.shape[1] % BLOCK:  # no block may span two experts
            codes, scales = zip(*(self.quantised(name, matrix) for matrix in values), strict=True)
            return torch.stack(codes), torch.stack(scales)
        flat, flat_scales = quantise(values.flatten(0, -2), self.scales_of(name), self.backend)
        return flat.view(values.shape), flat_scales.view(scale_shape(tuple(values.shape)))

    def laid_out(self, name: str, scales: Tensor, height: int) -> Tensor:
        """Packed scales have a row for each of the matrix's `height`."""
        if self.packing and self.packs(name):
            return pack_exponents(scales, self.packing.split.input_ranks(name))[..., :height, :]
        return scales

    def for_engines(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Each matrix's codes, with its scales right after. Those that come quantised must follow their scales."""
        waiting: dict[str, Tensor] = {}
        for name, tensor in weights:
            if name.endswith(SCALE_SUFFIX):
                waiting[name.removesuffix(SCALE_SUFFIX)] = tensor
            elif self.quantises(name):
                tensor, scales = (tensor, waiting.pop(name)) if tensor.dtype == CODES else self.quantised(name, tensor)
                yield name, tensor
                yield name + SCALE_SUFFIX, self.laid_out(name, scales, tensor.shape[-2])
            else:
                yield name, tensor
            del tensor  # before the next one is gathered


def stored_format(folder: Path, backend: str = "auto") -> Fp8Format | None:
    """The headers decide: a tensor is quantised if it has scales beside it."""
    scales = {name: each.scale for name, each in with_scales(read_headers(folder)).items() if each.scale}
    if not scales:
        return None
    config = read_config_json(folder)
    declared = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    kind: Scales = "bfloat16" if any(each.dtype == "BF16" for each in scales.values()) else "float32"
    kind = "power_of_two" if declared.get("scale_fmt") == "ue8m0" else kind
    return Fp8Format(frozenset(map(plain_name, scales)), kind, backend=backend)


def usual_format(blackwell: bool, backend: str) -> Fp8Format:
    """For a checkpoint that is not in FP8. Blackwell would round other scales, and so the weights, a second time."""
    return Fp8Format(scales="power_of_two" if blackwell else "float32", backend=backend)


def is_blackwell(device: str, gemm_backend: str) -> bool:
    """A CPU engine that is told to use DeepGEMM keeps its scales as Blackwell does."""
    return torch.cuda.get_device_capability()[0] == _BLACKWELL if device == "cuda" else gemm_backend == "deep_gemm"


def engine_format(config: Config, gpus: int | None = None) -> Fp8Format | None:
    """Of engines with that many GPUs, which are taken to be like this process's. None if their weights are not FP8."""
    if not has_fp8_weights(config):
        return None
    flags, backend = passthrough_attributes(config.engine.server_args), config.model.gdn_backend
    gemm = flags.get("sglang_fp8_gemm_backend", "auto")
    blackwell = is_blackwell(config.device, gemm)
    stored = stored_format(config.model_dir, backend) if config.architecture.stored_in_fp8 else None
    fp8 = stored or usual_format(blackwell, backend)
    has_deepgemm = os.environ.get("SGLANG_ENABLE_JIT_DEEPGEMM", "1").lower() not in ("0", "false", "no", "n")
    if not (blackwell and has_deepgemm and gemm in ("auto", "deep_gemm")):
        return fp8
    runner, exchange = flags.get("sglang_moe_runner_backend", "auto"), flags.get("sglang_moe_a2a_backend")
    experts = runner == "deep_gemm" or (runner == "auto" and exchange in _EXCHANGES_WITH_DEEPGEMM)
    split = EngineSplit.of(config, gpus or config.cluster.rollout_num_gpus_per_engine)
    return replace(fp8, packing=Packing(split, experts and config.device == "cuda"))
