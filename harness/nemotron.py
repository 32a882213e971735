"""Nemotron-H's small shapes, and the `config.json` of Nemotron 3 Nano."""

import json

import torch
from safetensors.torch import load_file, save_file

SHAPE = {
    "hybrid_override_pattern": "ME*-ME",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 24,
    "n_groups": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 24,
    "routed_scaling_factor": 2.5,
    "chunk_size": 32,
    # transformers alone floors every step at the first. It also draws the steps' bias between the two.
    "time_step_min": 1e-12,
    "time_step_floor": 0.05,
}
DENSE = {"hybrid_override_pattern": "M-M*"}
LATENT = {"hybrid_override_pattern": "ME*E", "moe_latent_size": 24}

NANO_PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
_NANO = {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 131072,
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "chunk_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}


def nano_shapes(parent, num_hidden_layers=None, **overrides):
    """Writes a folder under `parent` that holds only `config.json`, with all of its layers or the first few."""
    (folder := parent / "Nemotron-3-Nano-30B-A3B").mkdir(parents=True, exist_ok=True)
    config = _NANO | {"hybrid_override_pattern": NANO_PATTERN[:num_hidden_layers]} | overrides
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def as_released(folder):
    """Turns the `config.json` that transformers has saved into one that SGLang can read too."""
    config = json.loads((folder / "config.json").read_text())
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    config["hybrid_override_pattern"] = "".join(letters[kind] for kind in config.pop("layers_block_type"))
    del config["mtp_layers_block_type"], config["time_step_limit"]
    (folder / "config.json").write_text(json.dumps(config | {"mamba_n_groups": config["n_groups"]}))


def add_draft(folder, seed):
    """As Nemotron 3 Super stores its own: attention and then experts, here copies of the model's."""
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    tensors, hidden = load_file(path), config["hidden_size"]
    norm = tensors["backbone.norm_f.weight"]
    joining = torch.randn(hidden, 2 * hidden, generator=torch.Generator().manual_seed(seed)).to(norm) / hidden**0.5
    own = {"0.enorm": norm, "0.hnorm": norm, "0.eh_proj": joining, "1.final_layernorm": norm}
    draft = {f"mtp.layers.{module}.weight": tensor for module, tensor in own.items()}
    for number, letter in enumerate("*E"):
        source, target = f"backbone.layers.{config['hybrid_override_pattern'].index(letter)}.", f"mtp.layers.{number}."
        draft |= {name.replace(source, target): tensor for name, tensor in tensors.items() if name.startswith(source)}
    save_file({name: tensor.clone() for name, tensor in (tensors | draft).items()}, path, {"format": "pt"})
    config |= {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
    (folder / "config.json").write_text(json.dumps(config))
