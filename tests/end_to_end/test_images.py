"""Images through train.py and real SGLang, with a tower that trains and images that come back."""

import pytest

from harness.image_oracle import SHAPE
from harness.image_task import KEYS, MULTI_TURN, noise, uri_of
from harness.jobs import GAP, TRAIN, run, series, write_rows

FLAGS = """--device cpu --actor-num-gpus-per-node 1 --rollout-num-gpus 1 --apply-chat-template --rm-type random
    --num-rollout 3 --rollout-batch-size 4 --n-samples-per-prompt 2 --num-steps-per-rollout 1
    --rollout-max-response-len 4 --lr 1e-2 --entropy-coef 0.1 --metrics-file metrics.jsonl"""


@pytest.mark.slow
def test_engine_and_trainer_agree_after_every_sync_and_nothing_hangs(checkpoint, tmp_path):
    kinds = [{"built_in": True}, {}, {"stray": True}, {"text": "SVG has <image>"}]
    rows = [
        {"input": "<image>What is it?", "images": [uri_of(noise(row, 100, 60))], "metadata": kind}
        for row, kind in enumerate(kinds)
    ]
    model = checkpoint("qwen3_5", **SHAPE)
    files = "--hf-checkpoint", model, "--prompt-data", write_rows(tmp_path / "p.jsonl", rows)
    output = run(tmp_path, *TRAIN, *FLAGS.split(), *KEYS, *MULTI_TURN, *files)
    gaps = series(tmp_path / "metrics.jsonl", GAP)
    assert len(gaps) == 3 and max(gaps) < 1e-4
    assert series(tmp_path / "metrics.jsonl", "perf/tower_backwards") == [5] * 3
    assert "ends where no engine can read it" in output
