"""The `config.json` of each released Qwen3.5 and Qwen3-MoE size, for tests that need shapes but no weights."""

import json

# The layout that the manual's figures are for, with Qwen3.5-27B.
REFERENCE_JOB = (
    "--actor-num-nodes 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --context-parallel-size 8 "
    "--sequence-parallel --recompute-granularity full --rollout-max-context-len 131072"
)
_COLUMNS = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads linear_num_value_heads "
    "tie_word_embeddings"
)
SIZES = {
    "0.8B": (24, 1024, 3584, 8, 2, 16, True),
    "4B": (32, 2560, 9216, 16, 4, 32, True),
    "9B": (32, 4096, 12288, 16, 4, 32, False),
    "27B": (64, 5120, 17408, 24, 4, 48, False),
    "35B-A3B": (40, 2048, None, 16, 2, 32, False),
}
_SHARED = {
    "vocab_size": 248320,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
_TOWERS = {"0.8B": (12, 768, 3072, 12), "4B": (24, 1024, 4096, 16)}
_LARGEST_TOWER = (27, 1152, 4304, 16)
_EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_MOE_COLUMNS = "num_hidden_layers hidden_size intermediate_size num_attention_heads moe_intermediate_size"
MOE_SIZES = {"30B-A3B": (48, 2048, 6144, 32, 768), "235B-A22B": (94, 4096, 12288, 64, 1536)}
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1_000_000,
}


def qwen35_shapes(parent, size, vision=(), **overrides):
    """Writes the folder `Qwen3.5-<size>` under `parent`, holding only `config.json`. `vision` changes the tower."""
    text = _SHARED | dict(zip(_COLUMNS.split(), SIZES[size], strict=True))
    model_type = "qwen3_5"
    if text["intermediate_size"] is None:
        del text["intermediate_size"]
        text |= _EXPERTS
        model_type = "qwen3_5_moe"
    folder = parent / f"Qwen3.5-{size}"
    folder.mkdir(parents=True, exist_ok=True)
    keys = "depth", "hidden_size", "intermediate_size", "num_heads"
    tower = dict(zip(keys, _TOWERS.get(size, _LARGEST_TOWER), strict=True)) | dict(vision)
    config = {"model_type": model_type, "text_config": text | overrides, "vision_config": tower}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def qwen3_moe_shapes(parent, size):
    """The same for `Qwen3-<size>`."""
    config = _QWEN3_MOE | dict(zip(_MOE_COLUMNS.split(), MOE_SIZES[size], strict=True))
    folder = parent / f"Qwen3-{size}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
