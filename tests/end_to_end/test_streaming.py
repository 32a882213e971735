"""A fully asynchronous job, live against SGLang."""

import json

import pytest

from harness.jobs import GAP, PLUGINS, TRAIN_ASYNC, run, series, write_rows


@pytest.mark.slow
def test_every_prompt_is_trained_once_within_the_bound_by_the_engines_own_versions(checkpoint, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"task {row}"} for row in range(12)])
    (tmp_path / "tool.yaml").write_text("slow_share: 0.2\ntool_seconds: 1\n")
    flags = f"""
        --device cpu --hf-checkpoint {checkpoint("qwen3_5")} --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl
        --fully-async --max-weight-staleness 2 --use-tis --num-epoch 1 --save run --save-interval 4
        --rollout-batch-size 2 --n-samples-per-prompt 2 --num-steps-per-rollout 1 --rollout-max-response-len 16
        --custom-config-path tool.yaml --custom-generate-function-path {PLUGINS}.call_a_tool
        --group-rm --custom-rm-path {PLUGINS}.odd_share --rollout-sample-filter-path {PLUGINS}.record_samples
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
