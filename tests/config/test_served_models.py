"""--sglang-config and --eval-num-gpus: which engines they ask for, where those go, and what is refused."""

import asyncio
import json
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest
import yaml

from harness.shapes import qwen35_shapes
from slimecp.cluster.placement import bundle_sizes
from slimecp.config import parse_config
from slimecp.config.engine_groups import engine_groups
from slimecp.engine import plugin_attributes
from slimecp.engine.command import ServerAddress, server_arguments
from slimecp.engine.options import model_override
from slimecp.errors import UsageError
from slimecp.generation import http
from slimecp.generation.distillation import reward_func
from slimecp.generation.teacher_checks import check_teachers
from slimecp.hooks.args import flat_args
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_text
from slimecp.sample import Sample
from tests.engine.setups import job_flags, shapes_only

EVALUATES = "--eval-interval 1 --eval-prompt-data test prompts.jsonl --save run"
ACTOR = {"name": "actor", "server_groups": [{"worker_type": "regular", "num_gpus": 2}]}


def judge(*groups, **keys):
    return {"name": "judge", "model_path": "judge", "server_groups": list(groups) or [{"num_gpus": 2}], **keys}


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.chdir(shapes_only(tmp_path))
    for name in ("judge", "empty", "no_weights"):
        (tmp_path / name).mkdir()
    for name in ("judge", "no_weights"):  # of a family that only SGLang knows
        (tmp_path / name / "config.json").write_text(json.dumps({"model_type": "phi3", "num_attention_heads": 4}))
    (tmp_path / "judge/model.safetensors").touch()

    def parse(models, flags=""):
        (tmp_path / "models.yaml").write_text(yaml.safe_dump({"sglang": models}))
        return parse_config(job_flags(tmp_path, *["--sglang-config", "models.yaml"] * bool(models), *flags.split()))

    return parse


def test_each_group_gets_its_own_model_size_and_options(configured, tmp_path):
    groups = [{"num_gpus": 2}, {"num_gpus": 4, "num_gpus_per_engine": 4, "overrides": {"context_length": 99}}]
    overrides = {"disable_radix_cache": True, "quantization": "awq"}
    models = [
        {"name": "actor", "engine_groups": groups},
        judge({"worker_type": "placeholder", "num_gpus": 1}, {"num_gpus": 2, "overrides": overrides}),
    ]
    flags = f"--rollout-num-gpus-per-engine 2 --sglang-context-length 50 --sglang-watchdog-timeout 9 {EVALUATES}"
    config = configured(models, f"{flags} --eval-num-gpus 2 --eval-num-gpus-per-engine 1")
    assert config.cluster.rollout_num_gpus == 9
    assert bundle_sizes(config) == ([1], [2, 4, 1, 2, 1, 1])

    commands = [server_arguments(each, ServerAddress("", 1, 2, ""), 1, 0, 0) for each in engine_groups(config)]

    def values(flag):
        return [command[command.index(flag) + 1] if flag in command else None for command in commands]

    assert values("--model-path") == [str(tmp_path / name) for name in ("", "", "judge", "")]
    assert values("--tp-size") == ["2", "4", "2", "1"]
    assert values("--context-length") == ["50", "99", None, "50"]
    assert values("--quantization") == [None, None, "awq", None]
    assert values("--watchdog-timeout") == ["9"] * 4
    assert ["--disable-radix-cache" in command for command in commands] == [False, False, True, False]
    assert model_override(engine_groups(config)[2]) == []


def test_a_colocated_frozen_model_keeps_its_weights_on_the_host(configured):
    config = replace(configured([ACTOR, judge()], "--colocate --actor-num-gpus-per-node 4"), device="cuda")
    commands = [server_arguments(each, ServerAddress("", 1, 2, ""), 1, 0, 0) for each in engine_groups(config)]
    assert ["--enable-weights-cpu-backup" in command for command in commands] == [False, True]
    assert bundle_sizes(config) == ([4], [])


@pytest.mark.parametrize(
    ("models", "flags", "error"),
    [
        ([ACTOR, judge()], "--rollout-num-gpus 8", "its groups have 4 GPUs, but --rollout-num-gpus is 8"),
        ([ACTOR, judge()], "--colocate", "shares the trainer's 1 GPUs, but --rollout-num-gpus is 4"),
        ([ACTOR, judge(num_gpus_per_engine=4)], "", "'judge', group 1: num_gpus 2 is not a multiple"),
        ([ACTOR, judge({"num_gpus": 3}, num_gpus_per_engine=3)], "", "cannot split its 4 heads"),
        ([ACTOR, judge({"num_gpus": 4}, num_gpus_per_engine=4)], "--num-gpus-per-node 3", "4 GPUs spans nodes"),
        (
            [ACTOR, judge({"num_gpus": 4}, num_gpus_per_engine=4)],
            "--colocate --actor-num-nodes 2 --actor-num-gpus-per-node 4",
            "split unevenly .* would begin at GPU 2",
        ),
        ([ACTOR, judge({"num_gpus": 0})], "", "num_gpus must be at least 1"),
        ([ACTOR, judge({})], "", "group 1: num_gpus "),
        ([ACTOR, judge({"num_gpu": 1})], "", "unknown key 'num_gpu'; did you mean num_gpus"),
        ([ACTOR, judge(path="judge")], "", "unknown key 'path'"),
        ([ACTOR, judge({"num_gpus": 1, "overrides": {"contxt_length": 5}})], "", "engines of judge: unknown flag"),
        ([ACTOR, judge({"num_gpus": 1, "overrides": {"port": 5}})], "", "the job places its engines itself"),
        ([ACTOR, judge({"num_gpus": 1, "overrides": {"api_key": "k"}})], "", "give --sglang-api-key"),
        ([ACTOR, judge({"num_gpus": 1, "worker_type": "prefill"})], "", "worker_type prefill is refused"),
        ([ACTOR, judge({"num_gpus": 1, "worker_type": "placeholder"})], "", "no `regular` group"),
        ([ACTOR, judge(model_path="missing")], "", "'judge': model_path 'missing': no such folder"),
        ([ACTOR, judge(model_path="empty")], "", "'judge': cannot read .*config.json"),
        ([ACTOR, judge(model_path="no_weights")], "", "holds no weights"),
        ([ACTOR, judge(update_weights=True)], "", "needs `update_weights: false`"),
        ([ACTOR, judge(), judge()], "", "names the model 'judge' twice"),
        ([ACTOR, judge(name="../x")], "", "needs a `name`"),
        ([judge(), ACTOR], "", "'judge' comes first, so it is the policy"),
        ([ACTOR | {"server_groups": [{"num_gpus": 1, "overrides": {"quantization": "fp8"}}]}], "", "cannot differ"),
        ([ACTOR], "--rollout-external-engine-addrs 127.0.0.1:1", "cannot be combined"),
        ([], f"{EVALUATES} --eval-num-gpus 3 --eval-num-gpus-per-engine 2", "--eval-num-gpus 3 is not a multiple"),
        ([], "--eval-interval 1 --eval-prompt-data test prompts.jsonl --eval-num-gpus 1", "needs --save"),
        ([ACTOR, judge()], f"{EVALUATES} --eval-num-gpus 1 --colocate --actor-num-gpus-per-node 4", "released"),
    ],
)
def test_mistakes_are_named_before_anything_starts(configured, models, flags, error):
    with pytest.raises(UsageError, match=error):
        config = configured(models, flags)
        bundle_sizes(config)
        plugin_attributes(config)


@pytest.mark.parametrize("flags", ["", f"{EVALUATES} --num-rollout 0", f"{EVALUATES} --debug-rollout-only"])
def test_no_gpus_are_taken_for_evaluation_that_would_not_overlap_training(configured, flags):
    config = configured([], f"--eval-num-gpus 2 {flags}")
    assert bundle_sizes(config)[1] == [1]
    assert any("No effect" in notice and "--eval-num-gpus" in notice for notice in config.notices)


@pytest.mark.parametrize(("size", "fits"), [(1, False), (2, True)])
def test_the_plan_counts_a_frozen_model_and_the_engines_that_evaluate(tmp_path, size, fits):
    teacher = judge({"num_gpus": 2}, model_path=str(qwen35_shapes(tmp_path, "35B-A3B")), num_gpus_per_engine=size)
    (file := tmp_path / "models.yaml").write_text(yaml.safe_dump({"sglang": [ACTOR, teacher]}))
    flags = f"--hf-checkpoint {qwen35_shapes(tmp_path, '4B')} --sglang-config {file} --rollout-max-context-len 8192"
    flags += " --eval-interval 1 --eval-num-gpus 3 --sglang-mem-fraction-static 0.7"
    plan = make_plan(parse_config(flags.split(), purpose="plan"))
    assert (plan.trainer_fits, plan.fits) == (True, fits)
    assert f"judge: {2 // size} engine(s) of {size} GPU(s)" in plan_text(plan)
    assert "evaluation: 3 engine(s) of 1 GPU(s)" in plan_text(plan)


def test_a_frozen_models_name_stands_for_a_teachers_address(configured, checkpoint, monkeypatch):
    hooks = "slime.rollout.on_policy_distillation"
    flags = f"""--hf-checkpoint {checkpoint("llama")} --use-opd --opd-type sglang --opd-teacher-urls default=judge
        --custom-rm-path {hooks}.reward_func --custom-reward-post-process-path {hooks}.post_process_rewards"""
    config = configured([ACTOR, judge(model_path=str(checkpoint("qwen3")))], flags)
    check_teachers(config, args := flat_args(config))
    args.sglang_model_routers = {"judge": ("127.0.0.1", 9)}
    post = AsyncMock(return_value={"meta_info": {"input_token_logprobs": [[None, 1], [-0.5, 2]]}})
    monkeypatch.setattr(http, "post", post)
    asyncio.run(reward_func(args, Sample(tokens=[1, 2], response_length=1)))
    assert post.call_args.args[0] == "http://127.0.0.1:9/generate"
    with pytest.raises(UsageError, match="a frozen model of --sglang-config: judge"):
        configured([ACTOR, judge()], flags.replace("=judge", "=jduge"))
