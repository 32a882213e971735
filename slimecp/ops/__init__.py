"""Packed, context-parallel sequence operators. They need only torch and, for that back end, Triton."""

from slimecp.ops.attention import causal_attention
from slimecp.ops.attention.latent import latent_attention
from slimecp.ops.backend import resolve_backend
from slimecp.ops.convolution import causal_conv1d
from slimecp.ops.delta_rule import gated_delta_rule
from slimecp.ops.gates import delta_gates, sigmoid_gate, squared_relu, swiglu
from slimecp.ops.group_norm import gated_group_norm
from slimecp.ops.kimi_delta import kimi_delta_rule
from slimecp.ops.kimi_delta.check import check_kimi_backend
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.norm import gated_rms_norm
from slimecp.ops.retention import causal_retention
from slimecp.ops.retention.rotation import rotate_pairs
from slimecp.ops.rotary import norm_and_rotate
from slimecp.ops.selective import selective_scan
from slimecp.ops.selective.check import check_mamba_backend
from slimecp.ops.self_check import KernelCheck, check_backend, check_retention_backend
from slimecp.ops.stream_norm import add_rms_norm, rms_norm

__all__ = [
    "KernelCheck",
    "SequenceLayout",
    "add_rms_norm",
    "causal_attention",
    "causal_conv1d",
    "causal_retention",
    "check_backend",
    "check_kimi_backend",
    "check_mamba_backend",
    "check_retention_backend",
    "delta_gates",
    "gated_delta_rule",
    "gated_group_norm",
    "gated_rms_norm",
    "kimi_delta_rule",
    "latent_attention",
    "norm_and_rotate",
    "resolve_backend",
    "rms_norm",
    "rotate_pairs",
    "selective_scan",
    "sigmoid_gate",
    "squared_relu",
    "swiglu",
]
