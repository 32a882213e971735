"""The estimators and hooks inside the real trainer, where responses are spread over ranks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from harness import oracle
from harness.algorithms import ALGORITHMS
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.errors import JobError
from slimecp.plugins.trainer_hooks import load_trainer_hooks
from slimecp.trainer import Trainer

SHAPES = [(5, 30), (20, 1), (3, 14), (2, 9)] * 2
SEQUENCES = [
    replace(each, rollout_log_probs=np.linspace(-6.5, -5.5, each.response_length, dtype=np.float32))
    for each in random_sequences(shapes=SHAPES)
]
OPTIMIZER = ("--lr", 0.005, "--adam-eps", 0.01)
HERE = "tests.trainer.test_algorithms"


def updates(configs, sequences=SEQUENCES):
    """One process group serves all the configs, which must share a layout."""
    from megatron.core import parallel_state

    results = []
    for config in configs:
        trainer = Trainer(config, load_trainer_hooks(config))
        results.append((train_rollout(trainer, config, sequences), dict(trainer.named_weights())))
        parallel_state.destroy_model_parallel()
    return results


@pytest.fixture
def run(checkpoint):
    folder, reference = checkpoint("qwen3_5"), checkpoint("qwen3_5", seed=1)

    def run(flag_sets, sequences=SEQUENCES, **layout):
        common = (*OPTIMIZER, "--load", folder, *layout_flags(**layout))
        configs = [
            trainer_config(folder, *common, *f.split(), reference=reference, batch=4, steps=2) for f in flag_sets
        ]
        return run_ranks(configs[0].world_size, updates, configs, sequences)[0]

    def assert_same(first, second):
        for one, other in zip(first[0].steps, second[0].steps, strict=True):
            assert one["train/grad_norm"] == pytest.approx(other["train/grad_norm"], rel=2e-4)
            assert one["train/loss"] == pytest.approx(other["train/loss"], abs=1e-4)
        oracle.assert_same_update(folder, first[1], second[1])

    run.assert_same = assert_same
    return run


@pytest.mark.slow
def test_every_option_gives_the_same_update_at_cp1_and_cp2(run):
    flag_sets = list(ALGORITHMS.values())
    for single, split in zip(run(flag_sets), run(flag_sets, cp=2), strict=True):
        run.assert_same(single, split)


def test_whitening_spans_the_data_parallel_ranks(run):
    run.assert_same(*run([ALGORITHMS["reinforce"]]), *run([ALGORITHMS["reinforce"]], dp=2))


def advantages(args, rollout_data):
    pairs = zip(rollout_data["rewards"], rollout_data["kl"], strict=True)
    rollout_data["advantages"] = rollout_data["returns"] = [torch.full_like(kl, 2 * reward) for reward, kl in pairs]


def halve_advantages(args, rollout_id, rollout_data):
    for values in rollout_data["advantages"]:
        values /= 2


def tis(args, *, pg_loss, train_log_probs, rollout_log_probs, loss_masks, total_lengths, response_lengths):
    from slime.backends.megatron_utils.cp_utils import all_gather_with_cp

    whole = map(all_gather_with_cp, train_log_probs, total_lengths, response_lengths)
    weights = (torch.cat(list(whole)) - torch.cat(rollout_log_probs)).exp().clamp(args.tis_clip_low, args.tis_clip)
    return pg_loss * weights, loss_masks, {"weight": weights}


def reducer(total_lengths, response_lengths, loss_masks, calculate_per_token_loss):
    return lambda values: sum(
        (part * mask).sum() / mask.sum().clamp(min=1)
        for part, mask in zip(values.split(response_lengths), loss_masks, strict=True)
    )


def supervised(args, batch, logits, sum_of_sample_mean):
    log_softmax, start, chosen = logits[0, :, : args.vocab_size].log_softmax(-1), 0, []
    for tokens, length in zip(batch["unconcat_tokens"], batch["response_lengths"], strict=True):
        start += len(tokens)
        chosen.append(log_softmax[start - length - 1 : start - 1].gather(1, tokens[-length:, None])[:, 0])
    loss = sum_of_sample_mean(-torch.cat(chosen))
    return loss, {"nll": loss.detach()}


def test_hooks_that_restate_the_built_in_loss_give_its_update_under_cp(run):
    hooks = (
        f"--custom-advantage-function-path {HERE}.advantages --rollout-data-postprocess-path {HERE}.halve_advantages "
        f"--custom-tis-function-path {HERE}.tis --custom-pg-loss-reducer-function-path {HERE}.reducer"
    )
    built_in, hooked = run([ALGORITHMS["tis"], f"{ALGORITHMS['tis']} {hooks}"], cp=2)
    run.assert_same(built_in, hooked)
    assert 0.5 < hooked[0].steps[0]["train/weight"] < 1.2


def mismatch(args, *, pg_loss, train_log_probs, rollout_log_probs, loss_masks, **_):
    return pg_loss, loss_masks, {"mismatch": (torch.cat(train_log_probs) - torch.cat(rollout_log_probs)).abs()}


@pytest.mark.parametrize("steps", [1, 2])
def test_a_hook_sees_the_true_mismatch_when_the_engines_log_probs_are_the_old_policy(checkpoint, steps):
    flags = f"--use-rollout-logprobs --get-mismatch-metrics --custom-tis-function-path {HERE}.mismatch"
    config = trainer_config(checkpoint("llama"), *OPTIMIZER, *flags.split(), batch=8 // steps, steps=steps)
    (((report, _),),) = run_ranks(1, updates, [config])
    model = load_reference(checkpoint("llama"))
    gaps = [
        np.abs(oracle.score(model, s.tokens, s.response_length, 1.0)[0].detach().numpy() - s.rollout_log_probs)
        for s in SEQUENCES
    ]
    means = [gap[s.loss_mask].sum() / max(1, s.mask_total) for gap, s in zip(gaps, SEQUENCES, strict=True)]
    expected = np.reshape(means, (steps, -1)).mean(1)
    assert [step["train/mismatch"] for step in report.steps] == pytest.approx(expected, abs=1e-4)


def test_sft_and_a_custom_loss_match_transformers(run, checkpoint):
    plain = "--disable-compute-advantages-and-returns --loss-type"
    (sft,) = run([f"{plain} sft_loss"], cp=2)
    (custom,) = run([f"{plain} custom_loss --custom-loss-function-path {HERE}.supervised"])
    run.assert_same(sft, custom)
    model = load_reference(checkpoint("qwen3_5"))
    losses = [-oracle.score(model, s.tokens, s.response_length, 1.0)[0][s.loss_mask].mean() for s in SEQUENCES[:4]]
    assert sft[0].steps[0]["train/loss"] == pytest.approx(sum(losses).item() / 4, abs=1e-4)


def test_an_option_that_needs_engine_log_probs_names_the_sample_without_them(run):
    with pytest.raises(JobError, match="--use-tis needs rollout_log_probs, which sample 0"):
        run(["--use-tis"], random_sequences(shapes=SHAPES))
