"""GRPO updates under every kind of parallelism, against transformers and torch.optim.AdamW."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from harness import oracle
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.batch import MicroBatch
from slimecp.losses.hooks import LossHooks
from slimecp.ops import SequenceLayout
from slimecp.packing import pack_rollout
from slimecp.trainer import Trainer

FULL = ("--recompute-granularity", "full")
UNEVEN = ("--decoder-last-pipeline-num-layers", 1)
TIED = {"tie_word_embeddings": True}
SOME_DENSE = {"decoder_sparse_step": 2, "mlp_only_layers": [1], "norm_topk_prob": False}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 4.0, "high_freq_factor": 32.0}
# Two steps on one rollout, so that the second is off-policy and clipping is active.
STEPS = [random_sequences(0), random_sequences(1)]


@functools.cache
def expected(folder, reference, per_token):
    return oracle.grpo(folder, reference, STEPS, per_token)


def update(config):
    trainer = Trainer(config)
    report = train_rollout(trainer, config, STEPS[0] + STEPS[1])
    return report, dict(trainer.named_weights())


def check(folder, reference, flags, run=update):
    config = trainer_config(folder, *oracle.FLAGS, "--load", folder, *flags, reference=reference, steps=2)
    wanted = expected(folder, reference, "--calculate-per-token-loss" in flags)
    results = run_ranks(config.world_size, run, config, timeout=90)
    report, weights = results[0]
    assert [step["train/loss"] for step in report.steps] == pytest.approx(wanted.losses, abs=1e-4)
    assert [step["train/grad_norm"] for step in report.steps] == pytest.approx(wanted.grad_norms, rel=2e-4)
    assert report.steps[1]["train/pg_clipfrac"] > 0
    oracle.assert_same_update(folder, weights, wanted.weights)
    for _, others in results[1:]:
        assert all(torch.equal(weights[name], others[name]) for name in weights)


def short_name(value):
    if isinstance(value, dict):
        return "".join(f"{key}{size:d}" for key, size in value.items() if len(key) == 2)
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("family", "options", "layout", "flags"),
    [
        ("qwen3_5", {}, {}, ()),
        ("qwen3_5", {}, {"cp": 3}, ("--calculate-per-token-loss", "--log-probs-chunk-size", 7)),
        ("qwen3_5", {}, {"tp": 2, "cp": 2}, ("--recompute-granularity", "selective")),
        ("qwen3_5", {}, {"tp": 2, "dp": 2, "sp": True}, (*FULL, "--balance-data", "--optimizer-cpu-offload")),
        ("qwen3_5_text", TIED, {"pp": 2, "cp": 2}, (*FULL, *UNEVEN)),
        ("qwen3_5_text", TIED, {"pp": 3}, ("--decoder-first-pipeline-num-layers", 2)),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, {"tp": 4, "sp": True}, FULL),  # above the 2 KV heads
        ("llama", TIED, {"tp": 4}, ()),
        ("llama", {"rope_parameters": LLAMA3}, {"cp": 2}, ()),
        ("qwen3", {"rope_parameters": YARN}, {"tp": 2, "cp": 2, "sp": True}, ()),
        ("qwen2", {}, {"tp": 2, "cp": 2}, ()),
        ("qwen3_next", {}, {"tp": 2, "cp": 2}, ()),
        ("qwen3_5_moe", {}, {"cp": 2, "ep": 2}, FULL),
        ("qwen3_5_moe", {}, {"tp": 2, "dp": 2, "ep": 4}, ()),
        ("qwen3_5_moe", {}, {"pp": 2, "dp": 2, "ep": 2}, ()),
        ("qwen3_moe", {}, {"tp": 2, "ep": 2}, ()),
        ("qwen3_moe", SOME_DENSE, {"pp": 2, "cp": 2, "ep": 2}, FULL),
        ("retnet", {"share_decoder_input_output_embed": True}, {"tp": 2, "pp": 2, "sp": True}, FULL),
        ("retnet", {"activation_fn": "relu"}, {"tp": 2, "cp": 2}, ("--recompute-granularity", "selective")),
    ],
    ids=short_name,
)
def test_update_matches_transformers(checkpoint, family, options, layout, flags):
    check(checkpoint(family, **options), checkpoint(family, seed=1, **options), (*layout_flags(**layout), *flags))


@pytest.mark.parametrize("layout", [{"cp": 2, "ep": 4}, {"pp": 2, "ep": 2}], ids=short_name)
def test_empty_micro_batches_change_nothing(checkpoint, layout):
    """One at the start of a rank's share and one at its end, so that both ranks serve the other's tokens."""

    def padded_update(config):
        seen = []
        trainer = Trainer(config, LossHooks(postprocess=lambda _, responses: seen.extend(responses)))
        rank, empty = trainer.data_parallel_rank, (MicroBatch(()),)
        steps = [
            replace(step, micro_batches=empty * rank + step.micro_batches + empty * (1 - rank))
            for step in pack_rollout(STEPS[0] + STEPS[1], config)[rank]
        ]
        report = trainer.train(0, steps)
        assert len(seen) in (0, sum(len(batch.sequences) for step in steps for batch in step.micro_batches))
        assert report.rollout["rollout/advantages"] == pytest.approx(
            sum(each.reward for each in STEPS[0] + STEPS[1] if each.mask_total) / 16
        )
        return report, dict(trainer.named_weights())

    flags = (*layout_flags(dp=2, **layout), *FULL)
    check(checkpoint("qwen3_5_moe"), checkpoint("qwen3_5_moe", seed=1), flags, padded_update)


def test_the_comparison_notices_a_lost_cross_rank_gradient(checkpoint):
    start_all_gather = SequenceLayout.start_all_gather

    def lose_in_backward(layout, local):
        in_backward = torch._C._current_graph_task_id() >= 0
        return start_all_gather(layout, local * 0 if in_backward and local.dtype == torch.float32 else local)

    def broken_update(config):
        with mock.patch.object(SequenceLayout, "start_all_gather", lose_in_backward):
            return update(config)

    with pytest.raises(AssertionError):
        check(checkpoint("qwen3_5"), checkpoint("qwen3_5", seed=1), layout_flags(cp=2), broken_update)
