"""One PPO rollout through train.py and Ray, where the driver carries each DP rank's log-probs and values."""

import json

import pytest
import torch

from harness import oracle, ppo_oracle
from harness.jobs import PLUGINS, TRAIN, run, series
from harness.models import load_reference
from harness.training import layout_flags, random_sequences, sample_fields

KL_COEF, SEED = 0.2, 7


@pytest.mark.slow
def test_one_update_of_both_roles_matches_transformers(checkpoint, tmp_path, monkeypatch):
    folder, reference = checkpoint("qwen3_5"), checkpoint("qwen3_5", seed=1)
    sequences = random_sequences(shapes=[(5, 40), (20, 1), (3, 30), (13, 37)])
    groups = [[sample_fields(each, group_index=each.index, reward=each.reward)] for each in sequences]
    (tmp_path / "samples.json").write_text(json.dumps(groups))

    run(
        *(tmp_path, *TRAIN, *oracle.FLAGS, *layout_flags(dp=2), "--device", "cpu", "--seed", SEED),
        *("--hf-checkpoint", folder, "--load", folder, "--ref-load", reference, "--save-hf", "out/{rollout_id}"),
        *("--debug-train-only", "--disable-rollout-global-dataset", "--rollout-function-path", f"{PLUGINS}.replay"),
        *("--num-rollout", 1, "--rollout-batch-size", 4, "--n-samples-per-prompt", 1, "--global-batch-size", 4),
        *("--advantage-estimator", "ppo", "--critic-lr", 0.02, "--gamma", 0.95, "--lambd", 0.8, "--value-clip", 0.05),
        *("--kl-loss-coef", 0, "--kl-coef", KL_COEF, "--kl-loss-type", "k1", "--normalize-advantages"),
        *("--use-dynamic-batch-size", "--max-tokens-per-gpu", 70, "--balance-data", "--metrics-file", "metrics.jsonl"),
    )

    head = 0.02 * torch.randn(1, 32, generator=torch.Generator().manual_seed(SEED))
    rewards = ppo_oracle.token_rewards(folder, reference, sequences, KL_COEF)
    critic = ppo_oracle.train_critic(folder, head, [sequences], rewards, lr=0.02, gamma=0.95, lambd=0.8, clip=0.05)
    monkeypatch.setattr(oracle, "KL_COEF", 0)
    actor = oracle.grpo(folder, reference, [sequences], advantages=oracle.whitened(critic.advantages, sequences))

    metrics = tmp_path / "metrics.jsonl"
    assert series(metrics, "train/critic-value_loss") == pytest.approx(critic.losses, rel=1e-4)
    assert series(metrics, "train/critic-grad_norm") == pytest.approx(critic.grad_norms, rel=1e-3)
    assert series(metrics, "train/grad_norm") == pytest.approx(actor.grad_norms, rel=1e-3)
    oracle.assert_same_update(folder, oracle.text_weights(load_reference(tmp_path / "out/0")), actor.weights)
