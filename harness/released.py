"""The `config.json` of released models beyond Qwen's, by the name of their file in scripts/models/."""

import json

from slimecp.blocks.fp8 import quantization_config


def _columns(names, *values):
    return dict(zip(names.split(), values, strict=True))


_STACK = "num_hidden_layers hidden_size intermediate_size num_attention_heads vocab_size rope_theta rms_norm_eps"
_EXPERTS = "n_routed_experts num_experts_per_tok moe_intermediate_size routed_scaling_factor first_k_dense_replace"
_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "n_shared_experts": 1}
_LATENT = _columns("q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim", 1536, 512, 128, 64, 128)
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_FP8 = {"quantization_config": quantization_config([])}
_LONG = {"max_position_embeddings": 131072}
_GLM = _LONG | {"head_dim": 128, "attention_bias": True, "partial_rotary_factor": 0.5}
_GLM_MOE = _GLM | _ROUTER | {"model_type": "glm4_moe", "num_key_value_heads": 8, "num_nextn_predict_layers": 1}
_KIMI = {
    **_ROUTER | _LATENT | _FP8 | _LONG | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0},
    **_columns(_STACK, 61, 7168, 18432, 64, 163840, 50000.0, 1e-6) | _columns(_EXPERTS, 384, 8, 2048, 2.827, 1),
    "rope_scaling": _YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
}

CONFIGS = {
    "deepseek-v3": {
        **_ROUTER | _LATENT | _FP8 | {"model_type": "deepseek_v3", "n_group": 8, "topk_group": 4},
        **_columns(_STACK, 61, 7168, 18432, 128, 129280, 10000, 1e-6) | _columns(_EXPERTS, 256, 8, 2048, 2.5, 3),
        **{"rope_scaling": _YARN | {"factor": 40}, "max_position_embeddings": 163840, "num_nextn_predict_layers": 1},
    },
    "kimi-k2": _KIMI,
    "kimi-k2-thinking": _KIMI
    | {
        "rope_scaling": _KIMI["rope_scaling"] | {"factor": 64.0},
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
    },
    "moonlight": {
        **_ROUTER | _LATENT | {"model_type": "deepseek_v3", "q_lora_rank": None, "n_shared_experts": 2},
        **_columns(_STACK, 27, 2048, 11264, 16, 163840, 50000.0, 1e-5) | _columns(_EXPERTS, 64, 6, 1408, 2.446, 1),
        **{"max_position_embeddings": 8192, "num_nextn_predict_layers": 0},
    },
    "glm4.7-30B-A3B": {
        **_ROUTER | _LATENT | {"model_type": "glm4_moe_lite", "q_lora_rank": 768, "max_position_embeddings": 202752},
        **_columns(_STACK, 47, 2048, 10240, 20, 154880, 1000000, 1e-5) | _columns(_EXPERTS, 64, 4, 1536, 1.8, 1),
        **{"qk_nope_head_dim": 192, "v_head_dim": 256, "num_nextn_predict_layers": 1},
    },
    "glm4.5-106B-A12B": {
        **_GLM_MOE,
        **_columns(_STACK, 46, 4096, 10944, 96, 151552, 1000000, 1e-5) | _columns(_EXPERTS, 128, 8, 1408, 1.0, 1),
    },
    "glm4.5-355B-A32B": {
        **_GLM_MOE | {"use_qk_norm": True},
        **_columns(_STACK, 92, 5120, 12288, 96, 151552, 1000000, 1e-5) | _columns(_EXPERTS, 160, 8, 1536, 2.5, 3),
    },
    "glm4-9B": {
        **_GLM | {"model_type": "glm4", "num_key_value_heads": 2, "max_position_embeddings": 32768},
        **_columns(_STACK, 40, 4096, 13696, 32, 151552, 10000.0, 1e-5),
    },
    "mimo-7B-rl": {
        **{"model_type": "mimo", "num_key_value_heads": 8, "attention_bias": True, "num_nextn_predict_layers": 1},
        **_columns(_STACK, 36, 4096, 11008, 32, 151680, 640000, 1e-5),
    },
    "minimax-m2": {
        **_FP8 | {"model_type": "minimax_m2", "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64},
        **{"num_local_experts": 256, "num_experts_per_tok": 8, "max_position_embeddings": 196608},
        **_columns(_STACK, 62, 3072, 1536, 48, 200064, 5000000, 1e-6) | {"scoring_func": "sigmoid"},
    },
}


def released_shapes(parent, name, **overrides):
    """Writes a folder of that name under `parent`, holding only `config.json`."""
    (folder := parent / name).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | overrides))
    return folder
