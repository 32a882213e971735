"""Kimi Linear's small shape, and the `config.json` of the released model."""

import json

from safetensors.torch import load_file, save_file


def kda_layers(layers, heads, dim, interval=4):
    """A `linear_attn_config`, which counts from 1. As in the released model, the last of several layers attends."""
    full = [n for n in range(1, layers + 1) if n % interval == 0 or n == layers > 1]
    kda = [n for n in range(1, layers + 1) if n not in full]
    sizes = {"num_heads": heads, "head_dim": dim, "short_conv_kernel_size": 4}
    return {"num_hidden_layers": layers, "linear_attn_config": sizes | {"kda_layers": kda, "full_attn_layers": full}}


_RELEASED = kda_layers(27, 32, 128) | {
    "model_type": "kimi_linear",
    "architectures": ["KimiLinearForCausalLM"],
    "vocab_size": 163840,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "model_max_length": 1 << 20,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "num_experts": 256,
    "num_experts_per_token": 8,
    "num_shared_experts": 1,
    "moe_intermediate_size": 1024,
    "moe_renormalize": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
}
SHAPE = {key: value for key, value in _RELEASED.items() if key not in ("model_type", "architectures", "vocab_size")}
SHAPE |= kda_layers(4, 4, 16) | {"hidden_size": 32, "intermediate_size": 64, "model_max_length": 4096}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 24, "qk_nope_head_dim": 16}
SHAPE |= {"qk_rope_head_dim": 8, "v_head_dim": 16, "num_experts": 8, "num_experts_per_token": 2}
SHAPE |= {"moe_intermediate_size": 16}


def kimi_shapes(parent, num_hidden_layers=27, **overrides):
    """Writes a folder under `parent` that holds only `config.json`."""
    (folder := parent / "Kimi-Linear-48B-A3B").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_RELEASED | kda_layers(num_hidden_layers, 32, 128) | overrides))
    return folder


def released_name(name):
    """transformers saves a dense MLP under the experts' prefix, where neither SGLang nor we look for it."""
    for projection in "gate_proj", "up_proj", "down_proj":
        name = name.replace(f".block_sparse_moe.{projection}", f".mlp.{projection}")
    return name


def as_released(folder, shape):
    """Gives what transformers has saved the released model's names and keys."""
    path, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    save_file({released_name(name): x.clone() for name, x in load_file(path).items()}, path, {"format": "pt"})
    theirs = ("layer_types", "mlp_layer_types", "num_local_experts", "num_experts_per_tok", "n_shared_experts")
    theirs += ("norm_topk_prob", "n_group", "linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim")
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in theirs} | shape))
