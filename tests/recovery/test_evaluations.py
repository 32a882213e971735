"""--eval-num-gpus, through the real loop and trainer."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness.jobs import series, write_rows
from harness.local_job import run_locally
from slimecp.tracking.report.runs import read_runs

METRICS = Path("run/metrics.jsonl")
FLAGS = """
    --device cpu --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl --rollout-batch-size 2 --lr 0.01
    --n-samples-per-prompt 2 --num-steps-per-rollout 1 --rollout-max-response-len 4 --num-rollout 3 --save run
    --eval-num-gpus 1 --eval-interval 1 --eval-prompt-data test prompts.jsonl --eval-max-in-flight 4
    --custom-generate-function-path hooks.generate --custom-config-path hooks.yaml
    --rollout-data-postprocess-path hooks.in_the_trainer
"""
HOOKS = """
import asyncio, shutil, signal
from pathlib import Path

from slime.rollout import sglang_rollout
from slimecp.errors import TrainerLost

trained = []

async def generate(args, sample, sampling_params, evaluation=False):
    while evaluation and len(trained) < args.waits_for:  # which would never end if training waited too
        await asyncio.sleep(0.01)
    await sglang_rollout.generate(args, sample, sampling_params)
    version = int(sample.weight_versions[0])
    if evaluation:
        folder = sglang_rollout.GenerateState(args).engines.folder
        shutil.copy(folder / "model.safetensors", f"version_{version}.safetensors")
    sample.reward = -abs(version - 2) if evaluation else sample.index % 2
    return sample

def in_the_trainer(args, rollout_id, data):
    trained.append(rollout_id)
    if len(trained) == getattr(args, "stops_in", None):
        signal.raise_signal(signal.SIGTERM)
    if len(trained) == getattr(args, "dies_in", None):
        raise TrainerLost("on purpose")
"""
KEEPS_ARGS = """
import asyncio
from pathlib import Path

from slime.rollout.sglang_rollout import get_model_url
from slime.utils.http_utils import post
from slime.utils.types import Sample

urls = {}

async def generate(args, sample, sampling_params, evaluation=False):
    urls[evaluation] = get_model_url(args, "policy")
    while args.keeps_evaluations not in urls:
        await asyncio.sleep(0.01)
    if evaluation != args.keeps_evaluations:
        awaited = "eval/test" if args.keeps_evaluations else '"rollout/step": 1'
        while awaited not in Path("run/metrics.jsonl").read_text():
            await asyncio.sleep(0.01)
    reply = await post(urls[args.keeps_evaluations], {"input_ids": [1], "sampling_params": sampling_params})
    sample.tokens, sample.reward, sample.status = [1], sample.index % 2, Sample.Status.COMPLETED
    sample.append_response_tokens(args, tokens=[2], log_probs=[-1.0], meta_info=reply["meta_info"])
    return sample
"""


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hooks.py").write_text(HOOKS)
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"prompt {row}"} for row in range(2)])

    def job(flags="", status=0, asynchronous=False, **settings):
        Path("hooks.yaml").write_text(json.dumps({"waits_for": 0} | settings))
        flags = f"--hf-checkpoint {checkpoint('llama')} {FLAGS} {flags}"
        return run_locally(flags, status=status, asynchronous=asynchronous)

    return job


def assert_each_version_was_scored_once():
    assert series(METRICS, "eval/rollouts_trained") == [0, 1, 2, 3]
    assert series(METRICS, "eval/weight_version") == [1, 2, 3, 4]
    assert series(METRICS, "eval/test") == [-1, 0, -1, -2]
    assert not list(Path("run/eval_weights").iterdir())


def test_training_goes_on_and_late_scores_find_their_weights_and_checkpoints(run):
    best = "--keep-best-checkpoints 1 --best-checkpoint-metric eval/test --keep-last-checkpoints 1"
    output = run(f"--colocate {best} --save-interval 1 --save-hf hf/{{rollout_id}}", waits_for=3)
    assert_each_version_was_scored_once()
    assert "eval/test 0.000 | weight version 2, after 1 rollouts" in output
    for rollout_id in range(3):
        evaluated = load_file(f"version_{rollout_id + 2}.safetensors")
        torch.testing.assert_close(evaluated, load_file(f"hf/{rollout_id}/model.safetensors"), rtol=0, atol=0)
    assert Path("version_2.safetensors").read_bytes() != Path("version_3.safetensors").read_bytes()
    assert sorted(path.name for path in Path("run").glob("iter_*")) == ["iter_0000000", "iter_0000002"]
    assert Path("run/best").resolve().name == "iter_0000000"
    (report,) = read_runs([Path("run")])
    assert report.curves["eval/test"].points == [(0, -1), (1, 0), (2, -1), (3, -2)]
    assert list(report.eval_samples["test"]) == [0, 1, 2, 3]


def test_a_resumed_job_finishes_the_evaluations_that_a_stop_cut_short(run):
    assert "3 unfinished evaluation(s) stay" in run(status=143, waits_for=99, stops_in=2)
    assert series(METRICS, "eval/test") == []
    run("--load run")
    assert_each_version_was_scored_once()


def test_a_trainers_death_loses_no_score_and_leaves_none_of_undone_training(run):
    run("--save-interval 5 --fully-async", waits_for=3, dies_in=2)
    assert_each_version_was_scored_once()


def test_training_waits_at_the_limit_and_each_evaluation_gets_a_version(run):
    run("--eval-max-in-flight 1 --update-weights-interval 3", asynchronous=True)
    assert series(METRICS, "eval/weight_version") == [2, 3, 4]
    lines = [json.loads(line) for line in METRICS.read_text().splitlines()]
    assert [name for line in lines for name in ("train/loss", "eval/test") if name in line] == [
        "train/loss",
        "eval/test",
    ] * 3


@pytest.mark.parametrize(
    ("keeps_evaluations", "error"), [(True, "outside an evaluation"), (False, "of weight version 1 has samples of")]
)
def test_a_plugin_that_keeps_one_routers_address_is_told(run, keeps_evaluations, error):
    Path("keeps.py").write_text(KEEPS_ARGS)
    flags = "--custom-generate-function-path keeps.generate --eval-interval 3"
    assert error in run(flags, status=1, keeps_evaluations=keeps_evaluations)
