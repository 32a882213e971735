"""Precision, schedules, validation, offloading and bad numbers."""

import math
from dataclasses import replace

import pytest
import torch

from harness import oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.errors import JobError
from slimecp.packing import pack_validation
from slimecp.trainer import Trainer
from slimecp.trainer.adamw import PiecewiseAdamW

SHORT = random_sequences(shapes=[(3, 9), (4, 2)] * 2)


def on_ranks(config, work):
    return run_ranks(config.world_size, lambda: work(Trainer(config)), timeout=90)


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def test_default_packing_gives_the_update_of_one_sample_at_a_time(checkpoint):
    folder, sequences = checkpoint("qwen3_5_text"), random_sequences()

    def report(*flags):
        config = trainer_config(folder, "--rollout-max-context-len", 256, *flags, batching=())
        return on_ranks(config, lambda trainer: train_rollout(trainer, config, sequences))[0]

    packed, single = report(), report("--micro-batch-size", 1)
    assert (packed.rollout["perf/micro_batches"], single.rollout["perf/micro_batches"]) == (2, 8)
    assert packed.steps[0] == pytest.approx(single.steps[0], rel=1e-4, abs=1e-6)


def test_bf16_follows_float32_and_keeps_copies_identical(checkpoint):
    folder = checkpoint("qwen3_5_text", tie_word_embeddings=True)
    flags = (*layout_flags(tp=2, pp=2, sp=True), "--bf16", "--use-precision-aware-optimizer")
    config = trainer_config(folder, *oracle.FLAGS, *flags)

    def work(trainer):
        reports = [train_rollout(trainer, config, random_sequences(seed), seed) for seed in range(3)]
        shards = trainer._gatherer._shards.values()
        held = {(s.entry.layer, s.entry.parameter, s.rank): s.parameter.detach() for s in shards}
        return reports[0], dict(trainer.named_weights()), held

    results = on_ranks(config, work)
    expected = oracle.grpo(folder, folder, [random_sequences(0)])
    assert results[0][0].steps[0]["train/grad_norm"] == pytest.approx(expected.grad_norms[0], rel=0.1)
    wide = {name.split(".", 3)[-1] for name, tensor in results[0][1].items() if tensor.dtype == torch.float32}
    assert wide == {"linear_attn.A_log", "linear_attn.norm.weight"}
    first_seen = {}
    for _, _, held in results:
        for key, value in held.items():
            assert torch.equal(first_seen.setdefault(key, value), value), key
    assert len(first_seen) < sum(len(held) for _, _, held in results)


@pytest.mark.parametrize(("moments", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 0.03)])
def test_adamw_follows_torch_over_many_steps(monkeypatch, moments, tolerance):
    monkeypatch.setattr("slimecp.trainer.adamw.OPTIMIZER_PIECE", 700)
    options = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    ours, theirs = torch.zeros(2000, dtype=torch.bfloat16), torch.zeros(2000, requires_grad=True)
    optimizer = PiecewiseAdamW([{"params": [ours], **options}], (moments, moments), on_host=False)
    reference = torch.optim.AdamW([theirs], **options)
    torch.manual_seed(0)
    for step in range(600):  # the second moment must decay once gradients shrink, 0.1% at a time
        theirs.grad = (1 + torch.randn(2000)) * (1 if step < 50 else 0.1)
        ours.decoupled_grad = theirs.grad.clone()
        optimizer.step()
        reference.step()
    state = optimizer.state_of(ours)
    assert (state["master"] - theirs).norm() <= tolerance * theirs.norm()
    assert abs(state["exp_avg_sq"].float().mean() / reference.state[theirs]["exp_avg_sq"].mean() - 1) < 0.01
    assert torch.equal(ours, state["master"].bfloat16())


@pytest.mark.parametrize(
    ("style", "after_warm_up"),
    [
        ("constant", lambda step: 1),
        ("linear", lambda step: 0.1 + 0.9 * (1 - (step - 2) / 4)),
        ("cosine", lambda step: 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 2) / 4)) / 2),
    ],
)
def test_learning_rate_schedules(checkpoint, style, after_warm_up):
    flags = ("--lr", 1e-3, "--min-lr", 1e-4, "--lr-warmup-iters", 2, "--lr-decay-style", style, "--num-rollout", 3)
    config = trainer_config(checkpoint("llama"), *flags, batch=2, steps=2)
    (reports,) = on_ranks(config, lambda trainer: [train_rollout(trainer, config, SHORT, i) for i in range(3)])
    rates = [step["train/lr-pg_0"] for report in reports for step in report.steps]
    assert rates == pytest.approx([1e-3 * share for share in (0, 0.5, *map(after_warm_up, range(2, 6)))])


@pytest.mark.parametrize(("family", "layout"), [("qwen3_5", {"pp": 2, "cp": 2}), ("qwen3_5_moe", {"dp": 2, "ep": 2})])
def test_validation_loss_matches_transformers(checkpoint, family, layout):
    sequences = [each for each in random_sequences() if each.loss_mask.any()]
    config = trainer_config(checkpoint(family), *layout_flags(**layout), "--loss-type", "sft_loss")
    metrics = on_ranks(config, lambda trainer: trainer.validate(pack_validation(sequences, config)))[0]
    model, losses = load_reference(checkpoint(family)), []
    for each in sequences:
        labels = torch.tensor(each.tokens).long()
        tokens = labels.clone()
        labels[: each.prompt_length] = -100
        labels[each.prompt_length :][~each.loss_mask] = -100
        losses.append(model(input_ids=tokens[None], labels=labels[None]).loss.item())
    counts = [each.mask_total for each in sequences]
    by_token = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert metrics["eval/val_loss"] == pytest.approx(by_token, abs=1e-4)
    assert metrics["eval/val_sample_loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_offloading_frees_the_buffers_and_changes_nothing(checkpoint):
    config = trainer_config(checkpoint("qwen3_5_moe"), *oracle.FLAGS, *layout_flags(cp=2, ep=2), "--bf16", batch=4)

    def work(trainer, offload):
        for rollout_id in range(2):
            train_rollout(trainer, config, SHORT, rollout_id)
            if offload:
                trainer.offload()
                assert all(p.untyped_storage().size() == 0 for p in trainer._model.parameters())
            weights = dict(trainer.named_weights())
            trainer.onload()
        return weights

    plain, offloaded = (on_ranks(config, lambda trainer, o=offload: work(trainer, o))[0] for offload in (False, True))
    assert same(plain, offloaded)


def test_a_step_that_is_not_finite_is_skipped_everywhere_and_three_stop_the_job(checkpoint):
    config = trainer_config(checkpoint("llama"), "--lr", 0.01, *layout_flags(pp=2, dp=2), batch=4)
    poisoned = [replace(SHORT[0], reward=math.inf), *SHORT[1:]]

    def work(trainer):
        before = dict(trainer.named_weights())
        assert train_rollout(trainer, config, poisoned).steps[0]["train/skipped"] == 1
        assert same(before, dict(trainer.named_weights()))
        assert train_rollout(trainer, config, SHORT).steps[0]["train/skipped"] == 0
        assert not same(before, dict(trainer.named_weights()))
        for _ in range(2):
            train_rollout(trainer, config, poisoned)
        with pytest.raises(JobError, match="3 steps in a row"):
            train_rollout(trainer, config, poisoned)
        return trainer._optimizer.adam_steps

    assert on_ranks(config, work) == [1] * 4


def test_debug_dump_and_profile_are_written(checkpoint, tmp_path):
    flags = ("--save-debug-train-data", tmp_path / "{rollout_id}.pt", "--profile-dir", tmp_path / "trace")
    config = trainer_config(checkpoint("llama"), *layout_flags(dp=2), *flags, batch=4)
    on_ranks(config, lambda trainer: train_rollout(trainer, config, SHORT, 1))
    samples = torch.load(tmp_path / "1.pt", weights_only=True)["samples"]
    assert [sample["tokens"].tolist() for sample in samples] == [each.tokens.tolist() for each in SHORT]
    assert [sample["advantages"][0] for sample in samples] == pytest.approx([each.reward for each in SHORT])
    assert [path.name for path in (tmp_path / "trace").iterdir()] == ["rollout1-rank0.json.gz"]


def test_the_shim_leaves_device_contexts_working():
    with torch.device("meta"):
        assert torch.tensor([1.0]).is_meta and torch.zeros(1).is_meta
