"""--quantization-aware, against transformers with rounded weights and torch.optim.AdamW on the exact ones."""

import pytest
import torch

from harness import oracle
from harness.fp8 import WITH_EXPERTS, as_released_in_fp8, load_dequantised
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.trainer import Trainer
from tests.weights.folders import rewritten, with_separate_experts

SEQUENCES = random_sequences(0)


def update(config):
    trainer = Trainer(config)
    return train_rollout(trainer, config, SEQUENCES), dict(trainer.named_weights())


def test_the_gradient_at_the_rounded_weights_updates_the_exact_ones(checkpoint, tmp_path):
    exact = rewritten(checkpoint("qwen3_5_moe", **WITH_EXPERTS), tmp_path / "exact", with_separate_experts)
    rounded = load_reference(exact)
    rounded.load_state_dict(load_dequantised(as_released_in_fp8(exact, tmp_path / "fp8", torch.float32)).state_dict())
    rounded.save_pretrained(tmp_path / "rounded")
    at_rounded = oracle.grpo(tmp_path / "rounded", tmp_path / "rounded", [SEQUENCES])

    flags = ("--sglang-quantization", "fp8", "--quantization-aware", *layout_flags(tp=2, ep=2))
    config = trainer_config(exact, *oracle.FLAGS, *flags, reference=exact)
    report, weights = run_ranks(2, update, config, timeout=180)[0]
    (step,) = report.steps
    assert step["train/kl_loss"] == pytest.approx(0, abs=1e-9)  # the reference is rounded too
    assert step["train/loss"] == pytest.approx(at_rounded.losses[0], abs=1e-4)
    assert step["train/grad_norm"] == pytest.approx(at_rounded.grad_norms[0], rel=2e-4)

    before, rounded_before = oracle.text_weights(load_reference(exact)), oracle.text_weights(rounded)
    kept = 1 - oracle.LR * oracle.WEIGHT_DECAY  # the two differ only in matrices, which decay
    expected = {name: each + kept * (before[name] - rounded_before[name]) for name, each in at_rounded.weights.items()}
    oracle.assert_same_change(before, weights, expected)
