"""The stand-ins for SGLang's kernels refuse what they would otherwise compute wrongly."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from slimecp.cpu import sglang, sglang_kernels

X = torch.ones(2, 4)


def replaced_in(module, shim):
    """What the shim sets, on a stand-in for SGLang's module, which takes seconds to import."""
    package, parts = mock.MagicMock(), module.split(".")
    with mock.patch.dict(sys.modules, {".".join(parts[:n]): package for n in range(1, len(parts) + 1)}):
        sys.modules["sglang.kernels.ops.elementwise"] = package
        shim()
    return package


@pytest.mark.parametrize("option", [{"activation": "gelu"}, {"gemm1_alpha": 1.702}, {"swiglu_limit": 7.0}], ids=str)
def test_experts_with_another_activation(option):
    forward = replaced_in("sglang.srt.layers.moe", sglang._allow_expert_parallelism).fused_moe_native.moe_forward_native
    plain = {"activation": "silu", "is_gated": True, "apply_router_weight_on_input": False}
    plain |= dict.fromkeys(("gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit", "routed_scaling_factor"))
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        forward(mock.MagicMock(), X, mock.MagicMock(), SimpleNamespace(**plain | option))


def test_a_gated_norm_with_another_activation():
    norms = replaced_in("sglang.kernels.ops.attention.fla", sglang._replace_triton_kernels).layernorm_gated
    with pytest.raises(NotImplementedError, match="activation is 'tanh'"):
        norms.RMSNorm.forward(SimpleNamespace(activation="tanh"), X, X)


def test_a_convolution_without_an_activation():
    with pytest.raises(NotImplementedError, match="convolution's activation is None"):
        sglang_kernels.causal_conv1d_update_cpu(X, torch.ones(2, 4, 2), torch.ones(4, 3), None, None, torch.arange(2))


@pytest.mark.parametrize("step", ["extend", "decode"])
def test_attention_with_a_window(step):
    backend = replaced_in("sglang.srt.layers.attention.torch_native_backend", sglang._batch_attention)
    attend = getattr(backend.TorchNativeAttnBackend, f"_run_sdpa_forward_{step}")
    with pytest.raises(NotImplementedError, match="window is 127"):
        attend(None, scaling=1.0, causal=True, is_cross_attn=False, sliding_window_size=127)
