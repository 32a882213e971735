"""Block-FP8 weights in a CPU engine, where SGLang would demand AMX. They stay as loaded; each product dequantises.

Activations are not rounded, as they are on a GPU. With `--fp8-gemm-backend deep_gemm` the scales are kept packed, as on
Blackwell, so that a sync in that form can be checked against real values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.blocks.fp8 import BLOCK
from slimecp.cpu.sglang_kernels import local_experts


def serve_block_fp8() -> None:
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
    from sglang.srt.layers.quantization import fp8, fp8_utils
    from sglang.srt.utils import weight_checker_comparator

    def after_loading(_: Any, layer: Any) -> None:
        scales = layer.weight_scale_inv
        if fp8_utils.get_fp8_gemm_runner_backend().is_deep_gemm() and not scales.format_ue8m0:
            weights = dequantised(layer.weight, scales, torch.bfloat16)
            layer.weight.data, powers = fp8_utils.per_block_cast_to_fp8(weights)
            scales.data, scales.format_ue8m0 = _packed(powers)[: len(weights)], True

    def linear(_: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, dequantised(layer.weight, layer.weight_scale_inv, x.dtype), bias)

    def experts(_: Any, layer: Any, dispatch_output: Any) -> Any:
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        gate_up = dequantised(layer.w13_weight, layer.w13_weight_scale_inv, x.dtype)
        down = dequantised(layer.w2_weight, layer.w2_weight_scale_inv, x.dtype)
        out = local_experts(x, gate_up, down, routing.topk_ids, routing.topk_weights, layer.moe_runner_config)
        return StandardCombineInput(hidden_states=out)

    fp8.Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float32])
    fp8.dispatch_w8a8_block_fp8_linear = lambda **_: None
    fp8.Fp8LinearMethod.process_weights_after_loading, fp8.Fp8LinearMethod.apply = after_loading, linear
    fp8.Fp8MoEMethod.process_weights_after_loading, fp8.Fp8MoEMethod.apply = lambda _, layer: None, experts
    weight_checker_comparator.inverse_transform_scale_ue8m0 = lambda packed, mn: _unpacked(packed)[::BLOCK]


def dequantised(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    blocks = codes.data.float().unflatten(-1, (-1, BLOCK))
    by_row = _unpacked(scales.data) if scales.dtype == torch.int32 else scales.data.repeat_interleave(BLOCK, -2)
    return blocks.mul_(by_row[..., : blocks.shape[-3], : blocks.shape[-2], None]).flatten(-2).to(dtype)


def _packed(scales: Tensor) -> Tensor:
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(BLOCK, 0)
    return F.pad(exponents, (0, -exponents.shape[1] % 4)).view(torch.int32)


def _unpacked(packed: Tensor) -> Tensor:
    return (packed.view(torch.uint8).int() << 23).view(torch.float32)
