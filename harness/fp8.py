"""Tiny models whose sizes are whole FP8 blocks, and FP8 checkpoints made and read without slimecp."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from harness.kimi import kda_layers
from slimecp.cpu.transformers import use_torch_kernels

# Two layers, one of each kind. At TP2 a rank has one block of each width, which is a quarter of a packed scale.
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "full_attention_interval": 2}
WHOLE_BLOCKS |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
WHOLE_BLOCKS |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
WHOLE_BLOCKS |= {f"linear_{kind}_head_dim": 128 for kind in ("key", "value")}
WITH_EXPERTS = WHOLE_BLOCKS | {"num_experts": 4, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
_WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "moe_intermediate_size": 128}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
FP8_SHAPES = {"qwen3_5": WHOLE_BLOCKS, "qwen3_5_moe": WITH_EXPERTS}
FP8_SHAPES |= dict.fromkeys(("glm4", "glm4_moe"), _WIDE | _HEADS)
FP8_SHAPES["mimo"] = _WIDE | _HEADS | {"hidden_size": 256}
FP8_SHAPES["minimax_m2"] = _WIDE | _HEADS | {"intermediate_size": 128, "rotary_dim": 64}
# As in released models, the latent and the shared part of a key end within a block.
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
FP8_SHAPES |= dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe_lite"), _WIDE | _HEADS | _LATENT | {"head_dim": 64})
FP8_SHAPES["kimi_linear"] = FP8_SHAPES["kimi_k2"] | kda_layers(2, 2, 128) | {"q_lora_rank": None}
FP8_SHAPES["nemotron_h"] = _HEADS | {"hybrid_override_pattern": "M*E-", "mamba_head_dim": 32, "moe_latent_size": 128}
FP8_SHAPES["nemotron_h"] |= dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
FP8_SHAPES["nemotron_h"] |= {"moe_shared_expert_intermediate_size": 256}

_MATRIX = re.compile(
    r"(?!.*visual).*\.((q|k|v|o|out|gate|up|down|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|in_proj_(qkv|z|qkvz))\.weight"
)


def block_codes(matrix, scale_dtype=torch.float32):
    """From the format's definition, a block at a time."""
    codes, scales = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), []
    for top in range(0, matrix.shape[0], 128):
        for left in range(0, matrix.shape[1], 128):
            block = matrix[top : top + 128, left : left + 128].float()
            scales.append((block.abs().max().clamp(min=1e-12) / 448).to(scale_dtype))
            codes[top : top + 128, left : left + 128] = (block / scales[-1].float()).clamp(-448, 448)
    return codes, torch.stack(scales).view(-(-matrix.shape[0] // 128), -1)


def as_released_in_fp8(origin, folder, scale_dtype=torch.bfloat16, but=()):
    """`origin` has its experts one by one. `but` names modules to leave as they are."""
    shutil.copytree(origin, folder)
    tensors = {name: each.clone() for name, each in load_file(origin / "model.safetensors").items()}
    plain = []
    for name in [name for name, each in tensors.items() if name.endswith(".weight") and each.ndim > 1]:
        if _MATRIX.fullmatch(name) and not any(module in name for module in but):
            tensors[name], tensors[f"{name}_scale_inv"] = block_codes(tensors[name], scale_dtype)
        else:
            plain.append(name.removesuffix(".weight"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = declared | {"modules_to_not_convert": plain}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load_dequantised(folder):
    """An FP8 checkpoint as transformers reads it, in float32."""
    use_torch_kernels()
    model = getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    wanted = transformers.FineGrainedFP8Config(dequantize=True)
    return model.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", quantization_config=wanted)


def same_bytes(one, other):
    """torch cannot compare FP8."""
    flat = (each.contiguous().view(-1).view(torch.uint8) for each in (one, other))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(*flat)
