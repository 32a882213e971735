"""One GRPO update through train.py and Ray, against transformers and torch.optim.AdamW."""

import json
from dataclasses import replace

import numpy as np
import pytest

from harness import oracle
from harness.jobs import GAP, PLUGINS, TRAIN, run, series
from harness.models import load_reference
from harness.training import layout_flags, random_sequences, sample_fields

REWARDS = np.array([[1, 0, 0.5, 0], [0, 1, 1, 0.25]])
ENGINE_ERROR = 0.05


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("qwen3_5", {"cp": 4}, id="cp4"),
        pytest.param("qwen3_5", {"pp": 2, "dp": 2}, id="pp2-dp2"),
        pytest.param("qwen3_moe", {"tp": 2, "ep": 2}, id="tp2-ep2"),
        pytest.param("qwen3_moe", {"cp": 2, "ep": 2}, id="cp2-ep2"),
        # TP x CP exceeds the 2 key heads.
        pytest.param("qwen3_5", {"tp": 2, "pp": 2, "cp": 2, "sp": True}, id="tp2-pp2-cp2"),
    ],
)
@pytest.mark.slow
def test_one_update_matches_transformers(checkpoint, tmp_path, family, layout):
    folder, reference = checkpoint(family), checkpoint(family, seed=1)
    advantages = (REWARDS - REWARDS.mean(1, keepdims=True)) / (REWARDS.std(1, ddof=1, keepdims=True) + 1e-6)
    sequences = [replace(s, reward=float(a)) for s, a in zip(random_sequences(), advantages.flat, strict=True)]
    model = load_reference(folder)
    samples = [
        sample_fields(
            each,
            group_index=each.index // 4,
            rollout_log_probs=(oracle.score(model, each.tokens, each.response_length)[0] - ENGINE_ERROR).tolist(),
            reward=reward,
        )
        for each, reward in zip(sequences, REWARDS.flat, strict=True)
    ]
    (tmp_path / "samples.json").write_text(json.dumps([samples[:4], samples[4:]]))

    output = run(
        *(tmp_path, *TRAIN, *oracle.FLAGS, *layout_flags(**layout), "--device", "cpu"),
        *("--hf-checkpoint", folder, "--load", folder, "--ref-load", reference, "--save-hf", "out/{rollout_id}"),
        *("--debug-train-only", "--disable-rollout-global-dataset", "--rollout-function-path", f"{PLUGINS}.replay"),
        *("--num-rollout", 1, "--rollout-batch-size", 2, "--n-samples-per-prompt", 4, "--global-batch-size", 8),
        *("--use-dynamic-batch-size", "--max-tokens-per-gpu", 70, "--balance-data", "--recompute-granularity", "full"),
        *("--metrics-file", "metrics.jsonl"),
    )

    expected, metrics = oracle.grpo(folder, reference, [sequences]), tmp_path / "metrics.jsonl"
    assert series(metrics, "train/grad_norm") == pytest.approx(expected.grad_norms, rel=2e-4)
    assert series(metrics, "train/loss") == pytest.approx(expected.losses, abs=1e-4)
    oracle.assert_same_update(folder, oracle.text_weights(load_reference(tmp_path / "out/0")), expected.weights)
    assert series(metrics, GAP) == pytest.approx([ENGINE_ERROR * 7 / 8], abs=1e-4)  # one sample is fully masked
    assert "THE TRAINER AND THE ENGINES DISAGREE" in output
    assert "A worker died" not in output
