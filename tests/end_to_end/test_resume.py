"""Six rollouts equal three, a restart under another layout, and three more."""

import pytest

from harness import oracle
from harness.jobs import PLUGINS, TRAIN, run, series, write_rows
from harness.models import load_reference
from harness.training import layout_flags


def train(folder, model, *extra):
    folder.mkdir(exist_ok=True)
    write_rows(folder / "prompts.jsonl", [{"input": f"p{row}"} for row in range(11)])  # epochs wrap mid-rollout
    flags = f"""
        --device cpu --hf-checkpoint {model} --prompt-data prompts.jsonl --rollout-shuffle --debug-train-only
        --custom-generate-function-path {PLUGINS}.scripted --rollout-sample-filter-path {PLUGINS}.record_prompts
        --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
        --rollout-batch-size 2 --over-sampling-batch-size 3 --n-samples-per-prompt 2 --num-steps-per-rollout 2
        --lr 0.005 --adam-eps 0.01 --lr-decay-style cosine --lr-decay-iters 12
        --load run --save run --save-interval 1 --keep-last-checkpoints 1 --async-save --save-hf trained
    """
    run(folder, *TRAIN, *flags.split(), *extra)


@pytest.mark.slow
def test_a_restart_keeps_weights_optimizer_schedule_and_prompt_order(checkpoint, tmp_path):
    model, whole, halves = checkpoint("qwen3_5"), tmp_path / "whole", tmp_path / "halves"
    train(whole, model, "--num-rollout", 6, *layout_flags())
    train(halves, model, "--num-rollout", 3, *layout_flags(cp=2))
    train(halves, model, "--num-rollout", 6, *layout_flags(tp=2))

    assert (halves / "prompts_seen.txt").read_text() == (whole / "prompts_seen.txt").read_text()
    for name in ("train/step", "train/lr-pg_0"):
        assert series(halves / "run/metrics.jsonl", name) == series(whole / "run/metrics.jsonl", name)
    resumed, expected = (oracle.text_weights(load_reference(folder / "trained")) for folder in (halves, whole))
    oracle.assert_same_update(model, resumed, expected)
    assert [path.name for path in halves.glob("run/iter_*")] == ["iter_0000005"]
    assert len(list(halves.glob("run/rollout/*"))) <= 3
