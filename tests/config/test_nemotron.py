"""What is particular to Nemotron-H: its config.json, Megatron's flags and names for it, and LoRA's targets."""

import json
import subprocess

import pytest

from harness.launchers import SCRIPTS
from harness.nemotron import NANO_PATTERN, nano_shapes
from slimecp.blocks.lora import plan_adapters
from slimecp.config import parse_config
from slimecp.config.freezing import frozen_parameters
from slimecp.errors import UsageError
from slimecp.planner.parameters import ParameterCounts
from slimecp.planner.plan import make_plan

AS_TRANSFORMERS_SAVES = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "time_step_limit": [0.0, {"__float__": "Infinity"}],
}


def parse(folder, flags="", purpose="plan", **fields):
    return parse_config(["--hf-checkpoint", str(nano_shapes(folder, **fields)), *flags.split()], purpose)


def test_nano_has_its_scripts_shapes_and_fits_at_a_million_tokens(tmp_path):
    script = ["bash", "-c", 'source "$0"; echo "${MODEL_ARGS[@]}"', SCRIPTS / "models/nemotron-3-nano-30B-A3B.sh"]
    # TP x CP is 128, above its 64 heads.
    flags = f"""{subprocess.check_output(script, text=True)} --hybrid-override-pattern {NANO_PATTERN} --is-hybrid-model
        --moe-layer-freq 1 --tensor-model-parallel-size 2 --expert-model-parallel-size 8 --sequence-parallel
        --spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec
        --recompute-granularity full --rollout-max-context-len {1 << 20}"""
    for nodes in 8, 16:
        config = parse(tmp_path, f"{flags} --actor-num-nodes {nodes} --context-parallel-size {4 * nodes}")
        assert make_plan(config).fits
    assert ParameterCounts(config.architecture).total == pytest.approx(31.6e9, rel=2e-3)


@pytest.mark.parametrize(
    ("flags", "fields", "message"),
    [
        ("--mamba-num-groups 4", {}, "which gives 8"),
        ("--hybrid-layer-pattern M*", {}, "which gives MEMEM"),
        ("--swiglu", {}, "--swiglu does not apply"),
        ("--position-embedding-type rope", {}, "which gives none"),
        ("--moe-latent-size 1024", {}, "--moe-latent-size does not apply"),
        ("--tensor-model-parallel-size 4", {"n_groups": 2}, r"Mamba groups \(2\)"),
        ("--sglang-quantization fp8", {}, "an expert's width is 1856"),
        ("", {"hybrid_override_pattern": "MX"}, "'MX' must be made of"),
        ("", {"layers_block_type": ["conv"]}, "has 'conv'"),
        ("", {"n_groups": 5}, "not a multiple of n_groups 5"),
        ("", {"time_step_limit": [0.01, 5]}, "time_step_limit"),
        ("", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("", {"hybrid_override_pattern": "-", "intermediate_size": [64]}, "intermediate_size must be"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, fields, message):
    with pytest.raises(UsageError, match=message):
        parse(tmp_path, flags, **fields)


def test_what_sglang_cannot_read_trains_but_cannot_generate(tmp_path):
    assert parse(tmp_path, **AS_TRANSFORMERS_SAVES).model.hybrid_layer_pattern == "ME*-"
    for fields, remedy in (AS_TRANSFORMERS_SAVES, json.dumps("ME*-")), ({"n_groups": 4}, "mamba_n_groups"):
        with pytest.raises(UsageError, match="cannot generate") as caught:
            parse(tmp_path, purpose="train", **fields)
        assert remedy in str(caught.value)


def test_freezing_and_lora_know_its_names(tmp_path):
    def adapted(targets):
        config = parse(tmp_path, f"--lora-rank 4 --target-modules {targets}", num_hidden_layers=2)
        adapters = plan_adapters(config.architecture, config.lora.settings)
        return [module.partition(".mixer.")[2] for adapter in adapters for module in adapter.modules]

    projections = [f"{parent}experts.{name}_proj" for parent in ("", "shared_") for name in ("up", "down")]
    assert adapted("all-linear") == ["in_proj", *projections]  # PEFT could not load Mamba's out_proj
    assert adapted("out_proj linear_fc1") == ["out_proj", *projections[::2]]
    config = parse(tmp_path, r"--freeze-params-name-list mixer\.conv1d mixer\.D", num_hidden_layers=1)
    assert frozen_parameters(config) == {(0, f"mixer.{name}") for name in ("conv_weight", "conv_bias", "D")}
