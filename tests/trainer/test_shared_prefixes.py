"""With shared prefixes, log-probs and updates equal those of transformers, which runs every sample by itself."""

import functools

import numpy as np
import pytest
import torch

from harness import oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import grouped_sequences, layout_flags, train_rollout, trainer_config
from slimecp.trainer import Trainer

GROUPS = [(1, [4, 9]), (3, [30, 0, 2]), (63, [5, 1]), (64, [0, 0, 7]), (65, [3, 40])]


def random_groups(seed, samples=12):
    random = np.random.default_rng(seed)
    sizes = np.diff([0, *np.sort(random.choice(np.arange(1, samples), 3, replace=False)), samples])
    return [(int(random.integers(2, 70)), random.integers(0, 25, size).tolist()) for size in sizes]


# The second step is off-policy. Up to 20 tokens of each prefix are scored, with each sample's own mask and advantage.
STEPS = [
    grouped_sequences(GROUPS, scored_prefix=20),
    grouped_sequences(random_groups(1), 1, scored_prefix=20, first=12),
]


@functools.cache
def expected(folder, reference):
    with torch.no_grad():
        model = load_reference(folder)
        log_probs = [oracle.score(model, each.tokens, each.response_length)[0] for each in STEPS[0] + STEPS[1]]
    return log_probs, oracle.grpo(folder, reference, STEPS)


@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        ("qwen3_5", {}, ()),
        ("qwen3_5", {"cp": 3}, ("--recompute-granularity", "selective")),
        ("qwen3_5", {"cp": 4}, ()),
        ("qwen3_5", {"tp": 2, "pp": 2, "cp": 2, "sp": True}, ("--recompute-granularity", "full")),
        ("qwen3_5_moe", {"cp": 2, "dp": 2, "ep": 4}, ("--recompute-granularity", "auto")),
    ],
    ids=["cp1", "cp3", "cp4", "tp2pp2cp2", "experts"],
)
def test_log_probs_and_updates_match_transformers(checkpoint, tmp_path, family, layout, flags):
    folder, reference = checkpoint(family), checkpoint(family, seed=1)
    flags = [*oracle.FLAGS, *layout_flags(**layout), *flags, "--load", folder, "--share-prefixes", "on"]
    flags += [
        "--max-tokens-per-gpu",
        240 // layout.get("cp", 1),
        "--save-debug-train-data",
        tmp_path / "{rollout_id}.pt",
    ]
    config = trainer_config(folder, *flags, reference=reference, batch=12, steps=2)

    def update():
        trainer = Trainer(config)
        return train_rollout(trainer, config, STEPS[0] + STEPS[1]), dict(trainer.named_weights())

    log_probs, wanted = expected(folder, reference)
    report, weights = run_ranks(config.world_size, update, timeout=180)[0]
    for sample, values in zip(torch.load(tmp_path / "0.pt")["samples"], log_probs, strict=True):
        torch.testing.assert_close(sample["old_log_probs"], values * sample["mask"], rtol=0, atol=1e-4)
    assert [step["train/loss"] for step in report.steps] == pytest.approx(wanted.losses, abs=1e-4)
    assert [step["train/grad_norm"] for step in report.steps] == pytest.approx(wanted.grad_norms, rel=1e-4)
    oracle.assert_same_update(folder, weights, wanted.weights)
