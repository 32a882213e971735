"""Qwen3-MoE: Qwen3's attention, and experts without a shared one. Some layers may be dense instead."""

from typing import Any

from slimecp.blocks import Architecture, Layer
from slimecp.families.fields import Fields


def qwen3_moe(config: dict[str, Any]) -> Architecture:
    if "num_local_experts" in config:  # as transformers 5 writes it
        config = config | {"num_experts": config["num_local_experts"]}
    fields = Fields(config)
    attention = fields.attention(qk_norm=True)
    mixers = fields.mixers({attention.kind: attention})
    dense, step = config.get("mlp_only_layers") or [], config.get("decoder_sparse_step", 1)
    if step < 1:
        raise ValueError(f"decoder_sparse_step must be at least 1, not {step}")
    moe = fields.moe(shared_expert_size=0, normalized_by_default=False)
    sparse = [moe.shape.experts and n not in dense and (n + 1) % step == 0 for n in range(len(mixers))]
    stack = [Layer(mixer, moe if is_sparse else fields.mlp()) for mixer, is_sparse in zip(mixers, sparse, strict=True)]
    problem = None  # SGLang would load such a model without complaint, and leave some weights at random
    if not all(sparse):
        problem = "SGLang's Qwen3-MoE has no dense layers (mlp_only_layers, decoder_sparse_step)"
    elif config.get("tie_word_embeddings"):
        problem = "SGLang's Qwen3-MoE has no tied embeddings (tie_word_embeddings)"
    return fields.architecture("qwen3_moe", stack, engine_problem=problem)
