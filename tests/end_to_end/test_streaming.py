"""A fully asynchronous job, live against SGLang, with a frozen judge whose engine dies."""

import json

import pytest
import torch

from harness.jobs import GAP, PLUGINS, TRAIN_ASYNC, run, series, write_rows
from harness.models import load_reference

MODELS = """
sglang:
  - {name: actor, server_groups: [{worker_type: regular, num_gpus: 1}]}
  - {name: judge, model_path: JUDGE, server_groups: [{worker_type: regular, num_gpus: 1}]}
"""
JUDGE = """
import json
from pathlib import Path

import psutil
from slime.rollout.sglang_rollout import get_model_url
from slime.utils.http_utils import post

async def score(args, samples):
    if samples[0].index == 8:
        for each in psutil.Process().children(recursive=True):
            if args.judge in _command(each) and "supervisor" not in _command(each):
                each.kill()
    request = {"sampling_params": {"max_new_tokens": 0}, "return_logprob": True, "logprob_start_len": 0}
    rewards = []
    for sample in samples:
        reply = await post(get_model_url(args, "judge"), request | {"input_ids": sample.tokens})
        rewards.append(reply["meta_info"]["input_token_logprobs"][-1][0])
        with Path("judged.jsonl").open("a") as file:
            print(json.dumps([sample.tokens, rewards[-1]]), file=file)
    return rewards

def _command(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
"""


@pytest.mark.slow
def test_every_prompt_is_trained_once_within_the_bound_by_the_engines_own_versions(checkpoint, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"task {row}"} for row in range(12)])
    judge = checkpoint("llama")
    (tmp_path / "tool.yaml").write_text(f"slow_share: 0.2\ntool_seconds: 1\njudge: --model-path {judge}\n")
    (tmp_path / "models.yaml").write_text(MODELS.replace("JUDGE", str(judge)))
    (tmp_path / "judge.py").write_text(JUDGE)
    flags = f"""
        --device cpu --hf-checkpoint {checkpoint("qwen3_5")} --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl
        --fully-async --max-weight-staleness 2 --use-tis --num-epoch 1 --save run --save-interval 4
        --rollout-batch-size 2 --n-samples-per-prompt 2 --num-steps-per-rollout 1 --rollout-max-response-len 16
        --custom-config-path tool.yaml --custom-generate-function-path {PLUGINS}.call_a_tool
        --group-rm --custom-rm-path judge.score --sglang-config models.yaml
        --rollout-sample-filter-path {PLUGINS}.record_samples
    """
    run(tmp_path, *TRAIN_ASYNC, *flags.split())

    rollouts = [json.loads(line) for line in (tmp_path / "samples_seen.jsonl").read_text().splitlines()]
    assert sorted(sample["index"] for rollout in rollouts for sample in rollout) == list(range(24))
    staleness = [i + 1 - min(min(sample["versions"]) for sample in rollout) for i, rollout in enumerate(rollouts)]
    metrics = tmp_path / "run/metrics.jsonl"
    assert staleness == series(metrics, "rollout/fully_async/max_staleness")
    assert 0 < max(staleness) <= 2
    assert set(series(metrics, "rollout/fully_async/aborted_groups_filtered")) == {0}
    assert series(metrics, GAP)[0] <= 1e-3

    assert series(metrics, "health/engine_restarts")[-1] == 1
    frozen, judged = load_reference(judge), (tmp_path / "judged.jsonl").read_text().splitlines()
    assert len(judged) >= 24
    for tokens, reward in map(json.loads, judged):
        log_probs = frozen(torch.tensor([tokens])).logits[0, -2].log_softmax(-1)
        assert reward == pytest.approx(log_probs[tokens[-1]].item(), abs=1e-3)
