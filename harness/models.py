"""Small random checkpoints of every family, written by transformers or, for RetNet, torchscale."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from harness import kimi, nemotron, retnet
from slimecp.cli.quickstart.model import add_mtp_head, write_checkpoint
from slimecp.cpu.transformers import use_torch_kernels

ROUTER_BIAS = "e_score_correction_bias"  # a buffer, which no step may change
_DENSE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_HYBRID = _DENSE | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MOE = _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
LATENT = {"kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4}
# With any other epsilon transformers, which fixes that of the latents' norms, differs from SGLang and from us.
_DEEPSEEK = _DENSE | SIGMOID_EXPERTS | LATENT | {"q_lora_rank": 40, "head_dim": 8, "rms_norm_eps": 1e-6}
_DEEPSEEK |= {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 128}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_MINIMAX = {"rotary_dim": 8, "scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True}
_GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
# transformers has no class for these. It writes and runs them as another family, under which their config.json goes.
WRITTEN_AS = {"kimi_k2": ("deepseek_v3", "DeepseekV3ForCausalLM"), "mimo": ("qwen2", "MiMoForCausalLM")}
SHAPES = {
    "qwen3_5": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe": _MOE,
    "qwen3_next": _MOE,
    "llama": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "qwen3_moe": _DENSE | _EXPERTS | {"norm_topk_prob": True},
    "retnet": retnet.SHAPE,
    "nemotron_h": nemotron.SHAPE,
    "deepseek_v3": _DEEPSEEK | _GROUPS | {"rope_parameters": _YARN},
    "kimi_k2": _DEEPSEEK | {"rope_parameters": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0}},
    "kimi_linear": kimi.SHAPE | {"pad_token_id": None},
    "glm4_moe_lite": _DEEPSEEK | {"v_head_dim": 24},
    "minimax_m2": _DENSE | {"intermediate_size": 16, "num_local_experts": 8, "num_experts_per_tok": 2} | _MINIMAX,
    "mimo": _DENSE | {"head_dim": 8, "attention_bias": True, "num_nextn_predict_layers": 1},
    "glm4": _DENSE | {"pad_token_id": None},
    "glm4_moe": _DENSE | SIGMOID_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
}


def tiny_checkpoint(folder, family="qwen3_5", *, seed=0, dtype=torch.float32, mtp=False, **overrides) -> Path:
    """`family` is a transformers model type; `overrides` are keys of its (text) config. `mtp` adds that head."""
    folder = Path(folder)
    write = retnet.write_checkpoint if family == "retnet" else write_checkpoint
    written_as, architecture = WRITTEN_AS.get(family, (family, None))
    shape = copy.deepcopy(SHAPES[family] | overrides)
    write(folder, written_as, shape, seed=seed, prepare=lambda m: _randomize(m).to(dtype))
    if architecture:
        config = json.loads((folder / "config.json").read_text())
        config |= {"model_type": family, "architectures": [architecture], "auto_map": {"AutoConfig": "never.Run"}}
        (folder / "config.json").write_text(json.dumps(config))
    if family == "kimi_linear":
        kimi.as_released(folder, SHAPES[family] | overrides)
    if family == "nemotron_h":
        nemotron.as_released(folder)
        if mtp:
            nemotron.add_draft(folder, seed)
    elif mtp:
        (_add_next_layer if "first_k_dense_replace" in shape else add_mtp_head)(folder, seed)
    return folder


def _add_next_layer(folder, seed):
    """A draft as DeepSeek and GLM store theirs. Its layer is a copy of the last."""
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    last, new = (f"model.layers.{config['num_hidden_layers'] + offset}." for offset in (-1, 0))
    hidden, norm = config["hidden_size"], tensors["model.norm.weight"]
    joining = torch.randn(hidden, 2 * hidden, generator=torch.Generator().manual_seed(seed)).to(norm) / hidden**0.5
    own = {"enorm": norm, "hnorm": norm, "eh_proj": joining, "shared_head.norm": norm}
    own |= {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
    draft = {name.replace(last, new): tensor for name, tensor in tensors.items() if name.startswith(last)}
    draft |= {f"{new}{module}.weight": tensor for module, tensor in own.items()}
    save_file(tensors | {name: tensor.clone() for name, tensor in draft.items()}, path, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def _randomize(model):
    """Fresh models have constant norms and near-zero logits, which would hide swapped or ignored tensors."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-6, -3)  # slow decay: a state lost between ranks must show
            elif parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.4 if "conv1d" in name else parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(ROUTER_BIAS):
                buffer.normal_(std=0.1)
    return model


def load_reference(folder, dtype=torch.float32, **options):
    """The checkpoint as its family's own code runs it."""
    config = json.loads((Path(folder) / "config.json").read_text())
    if config["model_type"] == "retnet":
        return retnet.load_retnet(Path(folder), dtype)
    import transformers

    use_torch_kernels()
    options = {"dtype": dtype, "attn_implementation": "eager", **options}
    if known := WRITTEN_AS.get(config.pop("model_type")):
        known_config = transformers.AutoConfig.for_model(known[0], **config)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, config=known_config, **options)
    return getattr(transformers, config["architectures"][0]).from_pretrained(folder, **options)
