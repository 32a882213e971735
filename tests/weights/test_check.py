"""Nothing trains from partly random weights: a folder that is not exactly the model is refused by name."""

import json
import os
import subprocess
import sys

import pytest
import torch

from slimecp.blocks.model_table import weight_table
from slimecp.config.architecture import read_architecture
from slimecp.errors import UsageError
from slimecp.weights.check import check_source
from slimecp.weights.start import find_source
from tests.weights.folders import INDEX, rewritten, with_fused_experts, with_separate_experts

LAYER = "model.language_model.layers.0."
OUT_PROJ, FUSED = f"{LAYER}linear_attn.out_proj.weight", f"{LAYER}mlp.experts.gate_up_proj"


def check(folder):
    shape = read_architecture(folder)
    check_source(find_source(folder), shape, weight_table(shape))


@pytest.mark.parametrize(
    ("experts", "changes", "message"),
    [
        (dict, {OUT_PROJ: None}, "layers.0.linear_attn.out_proj.weight is missing"),
        (dict, {"lm_head.weight": None}, "lm_head.weight is missing"),
        (dict, {f"{LAYER}adapter.weight": torch.ones(2)}, "layers.0.adapter.weight is not part of the model"),
        (dict, {OUT_PROJ: torch.ones(64, 32)}, r"out_proj.weight has shape \[64, 32\], not \[32, 64\]"),
        (dict, {OUT_PROJ: torch.ones(32, 64, dtype=torch.float8_e4m3fn)}, "out_proj.weight has dtype F8_E4M3; quant"),
        (with_separate_experts, {f"{LAYER}mlp.experts.5.up_proj.weight": None}, "experts.5.up_proj.weight is missing"),
        (with_fused_experts, {FUSED: torch.ones(7, 32, 32)}, "experts.7.gate_proj.weight is missing"),
        (with_fused_experts, {FUSED: torch.ones(8, 33, 32)}, "experts.gate_up_proj is not part of the model"),
        (with_fused_experts, {FUSED: torch.ones(0, 32, 32)}, "experts.0.gate_proj.weight is missing"),
    ],
)
def test_a_wrong_tensor_is_named(checkpoint, tmp_path, experts, changes, message):
    def change(tensors):
        return {name: tensor for name, tensor in (experts(tensors) | changes).items() if tensor is not None}

    with pytest.raises(UsageError, match=message):
        check(rewritten(checkpoint("qwen3_5_moe"), tmp_path / "model", change))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "lacks model-00002-of-00003.safetensors"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "cannot read .*model-00002-of-00003"),
        (lambda shard: shard.write_text("version of a Git LFS pointer\n"), "cannot read .*model-00002-of-00003"),
        (lambda shard: shard.with_name(INDEX).write_text("{"), "is not a safetensors index"),
        (lambda shard: shard.with_name(INDEX).unlink(), "holds neither model.safetensors nor"),
    ],
)
def test_a_damaged_download_is_named(checkpoint, tmp_path, damage, message):
    folder = rewritten(checkpoint("qwen3"), tmp_path / "model", shards=3)
    check(folder)
    damage(folder / "model-00002-of-00003.safetensors")
    with pytest.raises(UsageError, match=message):
        check(folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "gemma3"}, "'gemma3' is not supported; choose from"),
        ({"model_type": "glm_moe_dsa"}, "'glm_moe_dsa' is not supported: .* sparse attention"),
        ({"model_type": "qwen4_exp"}, "'qwen4_exp' is not supported: .* residual streams"),
        ({"model_type": "gpt_oss"}, "'gpt_oss' is not supported: .* windows and sinks"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "quantised .* INT4"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[64, 32\], not \[128, 32\](.|\n)*and 4 more"),
    ],
)
def test_a_config_that_cannot_be_trained_is_named(checkpoint, tmp_path, keys, message):
    path = rewritten(checkpoint("qwen3"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    with pytest.raises(UsageError, match=message):
        check(path.parent)


def test_checking_does_not_import_torch():
    code = "import sys, slimecp.weights.check, slimecp.blocks.model_table; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
