"""On-policy distillation against transformers."""

import pytest

from harness import oracle
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.batch import TEACHER_LOG_PROBS
from slimecp.trainer import Trainer

SEQUENCES = random_sequences()


@pytest.mark.parametrize(("kind", "layout"), [("megatron", {"tp": 2, "cp": 2, "sp": True}), ("sglang", {"pp": 2})])
def test_one_rollout_equals_transformers(checkpoint, kind, layout):
    folder, reference, teacher = (checkpoint("qwen3_5", **seed) for seed in ({}, {"seed": 1}, {"seed": 2}))
    students, teachers = (oracle.log_probs_of(each, SEQUENCES) for each in (folder, teacher))
    flags = ["--use-opd", "--opd-type", kind, "--opd-kl-coef", 0.7, "--normalize-advantages", "--load", folder]
    sequences = SEQUENCES
    if kind == "megatron":
        flags += ["--opd-teacher-load", teacher]
    else:
        sequences = [each.with_columns({TEACHER_LOG_PROBS: teachers[each.index].numpy()}) for each in SEQUENCES]
    config = trainer_config(
        folder, *oracle.FLAGS, *flags, *layout_flags(**layout), reference=reference, batch=4, steps=2
    )

    def update():
        trainer = Trainer(config)
        return train_rollout(trainer, config, sequences), dict(trainer.named_weights())

    report, weights = run_ranks(config.world_size, update)[0]

    kls = [ours - theirs for ours, theirs in zip(students, teachers, strict=True)]
    advantages = oracle.whitened([each.reward - 0.7 * kls[each.index] for each in SEQUENCES], SEQUENCES)
    expected = oracle.grpo(folder, reference, [SEQUENCES[:4], SEQUENCES[4:]], advantages=advantages)
    assert [step["train/loss"] for step in report.steps] == pytest.approx(expected.losses, abs=1e-4)
    assert [step["train/grad_norm"] for step in report.steps] == pytest.approx(expected.grad_norms, rel=1e-3)
    oracle.assert_same_update(folder, weights, expected.weights)
    for name, values in (("opd_reverse_kl", kls), ("teacher_log_probs", teachers)):
        mean = float(oracle.mean_of_samples(values, SEQUENCES))
        assert report.rollout[f"rollout/{name}"] == pytest.approx(mean, abs=1e-4)
