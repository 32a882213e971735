"""The kinds of block that layers are made of. Each is a frozen spec of plain sizes, and needs no torch.

A spec answers for its own weights, FLOPs, memory, exchanges, splits, names in Megatron and an engine's cache.
`slimecp.models` has a module for each.
"""

from slimecp.blocks.architecture import Addition, Architecture, TensorNames
from slimecp.blocks.attention import Attention
from slimecp.blocks.gated_delta_net import GatedDeltaNet, GdnShape
from slimecp.blocks.kimi_delta_attention import KimiDeltaAttention
from slimecp.blocks.latent_attention import LatentAttention
from slimecp.blocks.layer import Layer
from slimecp.blocks.mamba import Mamba2
from slimecp.blocks.mlp import Mlp
from slimecp.blocks.moe import Moe, MoeNames, MoeShape
from slimecp.blocks.retention import Retention
from slimecp.blocks.router import Router, SigmoidRouter, SoftmaxRouter
from slimecp.blocks.share import Share
from slimecp.blocks.spec import CacheBytes, Cost, Exchange, FeedForward, Keepable, Mixer, Serving, Spec
from slimecp.blocks.tower import Tower

__all__ = [
    "Addition",
    "Architecture",
    "Attention",
    "CacheBytes",
    "Cost",
    "Exchange",
    "FeedForward",
    "GatedDeltaNet",
    "GdnShape",
    "Keepable",
    "KimiDeltaAttention",
    "LatentAttention",
    "Layer",
    "Mamba2",
    "Mixer",
    "Mlp",
    "Moe",
    "MoeNames",
    "MoeShape",
    "Retention",
    "Router",
    "Serving",
    "Share",
    "SigmoidRouter",
    "SoftmaxRouter",
    "Spec",
    "TensorNames",
    "Tower",
]
