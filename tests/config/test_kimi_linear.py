"""What is particular to Kimi Linear: its config.json, its flags and its names."""

import subprocess

import pytest
import transformers

from harness.kimi import kda_layers, kimi_shapes
from harness.launchers import SCRIPTS
from slimecp.config import parse_config
from slimecp.config.architecture import read_architecture
from slimecp.config.freezing import frozen_parameters
from slimecp.errors import UsageError
from slimecp.planner.parameters import ParameterCounts
from slimecp.planner.plan import make_plan

LINEAR = kda_layers(27, 32, 128)["linear_attn_config"]


def parse(folder, flags="", purpose="plan", **fields):
    return parse_config(["--hf-checkpoint", str(kimi_shapes(folder, **fields)), *flags.split()], purpose)


def test_it_has_its_scripts_shapes_and_fits_at_a_million_tokens(tmp_path):
    script = ["bash", "-c", 'source "$0"; echo "${MODEL_ARGS[@]}"', SCRIPTS / "models/kimi-linear-48B-A3B.sh"]
    flags = f"""{subprocess.check_output(script, text=True)} --actor-num-nodes 8 --tensor-model-parallel-size 2
        --context-parallel-size 32 --expert-model-parallel-size 8 --sequence-parallel --recompute-granularity full
        --rollout-max-context-len {1 << 20}"""
    config = parse(tmp_path, flags)
    assert make_plan(config).fits
    assert ParameterCounts(config.architecture).total == pytest.approx(49.1e9, rel=2e-3)


@pytest.mark.parametrize(
    ("flags", "fields", "message"),
    [
        ("--position-embedding-type rope", {}, "which gives none"),
        ("--tensor-model-parallel-size 4", {"linear_attn_config": LINEAR | {"num_heads": 6}}, r"KDA heads \(6\)"),
        ("", {"linear_attn_config": LINEAR | {"kda_layers": [0, 1, 2]}}, "each layer from 1 to 27 once"),
        ("", {"linear_attn_config": LINEAR | {"gate_lower_bound": -5}}, "gate_lower_bound"),
        ("", {"layer_types": ["linear_attention"] * 27}, "layer_types differs"),
        ("", {"mla_use_nope": False}, "mla_use_nope"),
        ("", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("", {"attn_res_block_size": 4}, "attn_res_block_size"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, fields, message):
    with pytest.raises(UsageError, match=message):
        parse(tmp_path, flags, **fields)


@pytest.mark.parametrize("fields", [{"rms_norm_eps": 1e-6}, {"q_lora_rank": 64}], ids=str)
def test_what_sglang_would_serve_wrongly_cannot_generate(tmp_path, fields):
    with pytest.raises(UsageError, match=f"cannot generate.*{next(iter(fields))}"):
        parse(tmp_path, purpose="train", **fields)


def test_the_config_that_transformers_writes_is_the_same_model(tmp_path):
    released = read_architecture(kimi_shapes(tmp_path))
    transformers.KimiLinearConfig(layer_types=[layer.blocks[0].kind for layer in released.stack]).save_pretrained(
        tmp_path
    )
    written = read_architecture(tmp_path)
    assert (written.stack, written.max_positions) == (released.stack, released.max_positions)
    assert "linear_attn_config" in written.engine_problem


def test_freezing_knows_its_names(tmp_path):
    config = parse(tmp_path, "--freeze-params-name-list conv1d self_attn.f_", num_hidden_layers=1)
    names = "conv_weight", "f_a_proj.weight", "f_b_proj.weight"
    assert frozen_parameters(config) == {(0, f"self_attn.{name}") for name in names}
