"""What is particular to Qwen's config.json files. tests/trainer/test_retnet.py has RetNet's."""

import json

import pytest

from harness.shapes import qwen3_moe_shapes
from slimecp.config import parse_config
from slimecp.config.job import FLAGS
from slimecp.errors import UsageError
from slimecp.planner.plan import make_plan
from tests.config import conftest


def parse(folder, flags="", purpose="plan", **fields):
    path = qwen3_moe_shapes(folder, "30B-A3B") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return parse_config(["--hf-checkpoint", str(path.parent), *flags.split()], purpose)


@pytest.mark.parametrize(
    ("fields", "right", "wrong"),
    [
        ({}, "[1]*48", "[0]+[1]*47"),
        ({"mlp_only_layers": [0, 1, 2]}, "[0]*3+[1]*45", "1"),
        ({"decoder_sparse_step": 2}, "([0]+[1])*24", "2"),  # Megatron's 2 begins with experts
        ({"mlp_only_layers": list(range(1, 48, 2))}, "2", "[1]*10**12"),
    ],
)
def test_dense_layers_are_checked_against_the_flag(tmp_path, fields, right, wrong):
    assert parse(tmp_path, f"--moe-layer-freq {right} --ffn-hidden-size 6144", **fields).model.num_experts == 128
    with pytest.raises(UsageError, match="differs from config"):
        parse(tmp_path, f"--moe-layer-freq {wrong}", **fields)


@pytest.mark.parametrize("fields", [{"mlp_only_layers": [0]}, {"tie_word_embeddings": True}])
def test_what_sglang_would_misread_cannot_generate(tmp_path, fields):
    with pytest.raises(UsageError, match=f"cannot generate: SGLang's .*{next(iter(fields))}"):
        parse(tmp_path, purpose="train", **fields)


def test_a_rotary_share_that_sglang_would_not_see_cannot_generate(workspace):
    path = workspace / "Qwen3.5-27B/config.json"
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    text["rope_parameters"]["partial_rotary_factor"] = 0.5
    path.write_text(json.dumps(config))
    assert "partial_rotary_factor" in conftest.refusal()
    text["partial_rotary_factor"] = 0.5
    path.write_text(json.dumps(config))
    assert conftest.parse().architecture.rope["partial_rotary_factor"] == 0.5


def test_the_plan_gives_frozen_experts_no_gradient_and_no_state(tmp_path):
    layout = "--actor-num-nodes 4 --expert-model-parallel-size 4 --pipeline-model-parallel-size 2"
    flags = f"{layout} --rollout-max-context-len 128 --recompute-granularity full"
    freeze = r"--freeze-params-name-list layers\.47\.mlp\.experts"
    whole, part = (make_plan(parse(tmp_path, f"{flags} {extra}")).stages for extra in ("", freeze))
    assert whole[0].phases["optimizer_step"] == part[0].phases["optimizer_step"]
    before, after = whole[1].phases["optimizer_step"], part[1].phases["optimizer_step"]
    held = 128 // 4 * 3 * 2048 * 768  # of one layer's experts; four ranks hold the same ones
    assert before.weights == after.weights
    assert (before.gradients - after.gradients, before.optimizer - after.optimizer) == (4 * held, 12 * held // 4)


@pytest.mark.parametrize("purpose", ["plan", "train"])
def test_a_refused_checkpoint_is_refused_for_its_own_reason_under_any_switch(tmp_path, purpose):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "no_such_family"}))
    switches = [[flag.name] for flag in FLAGS.values() if flag.kind is bool]
    others = ["--lora-rank 2 --target-modules q_proj", "--advantage-estimator ppo", "--expert-model-parallel-size 2"]
    others += ["--freeze-params-name-list x", "--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 1"]
    for words in [*switches, *map(str.split, others)]:
        with pytest.raises(UsageError, match="no_such_family"):
            parse_config(["--hf-checkpoint", str(tmp_path), *words], purpose)
