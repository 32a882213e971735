"""What only some families need of a CPU engine. Other families' engines are spared the imports."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from slimecp.cpu.sglang_fp8 import dequantised
from slimecp.cpu.sglang_kimi import serve_kda
from slimecp.cpu.sglang_mamba import serve_mamba, widen_router_products


def serve_latent_attention() -> None:
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.models.deepseek_common import deepseek_weight_loader
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    # For a new prompt SGLang would expand the keys, which its CPU back end then looks for in the cache of latents.
    AttentionBackendRegistry.register("torch_native", lambda attention, batch: AttnForwardMethod.MLA)
    # The CPU's own tables are for YaRN only. The last argument, which the GPU's function lacks, is the device.
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])

    def expansion_in_full(codes: Tensor, scales: Tensor, _: Any) -> tuple[Tensor, float]:
        return dequantised(codes, scales, torch.get_default_dtype()), 1.0

    # As on a GPU. On a CPU the FP8 expansion would be rounded once more, with one scale for all its blocks.
    deepseek_weight_loader.block_quant_to_tensor_quant = expansion_in_full


def serve_norms_across_heads() -> None:
    # MiniMax-M2's two norms are one Triton kernel. Each has a torch version too, which sums over the ranks.
    from sglang.srt.models import minimax_m2

    def one_by_one(q_norm: Any, k_norm: Any) -> SimpleNamespace:
        return SimpleNamespace(forward=lambda q, k: (q_norm(q), k_norm(k)))

    minimax_m2.MiniMaxM2QKRMSNorm = one_by_one


def scale_routed_experts() -> None:
    # For a model that leaves `routed_scaling_factor` to the experts' kernel on a CPU too. DeepSeek's applies it itself.
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    forward = FusedMoE.forward

    def scaled(self: Any, *inputs: Any, **options: Any) -> Tensor:
        out = forward(self, *inputs, **options)
        return (
            out
            if self.should_fuse_routed_scaling_factor_in_topk
            else out * self.moe_runner_config.routed_scaling_factor
        )

    FusedMoE.forward = scaled


# By `model_type`.
SHIMS: dict[str, tuple[Callable[[], None], ...]] = {
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe_lite"), (serve_latent_attention,)),
    "kimi_linear": (serve_latent_attention, serve_kda, scale_routed_experts),
    "nemotron_h": (serve_mamba, widen_router_products, scale_routed_experts),
    "minimax_m2": (serve_norms_across_heads,),
}
# The name of SGLang's file for a family begins the family's `model_type`, unless it is given here.
MODEL_FILES = {"deepseek_v3": "deepseek_v2", "kimi_k2": "deepseek_v2"}
