"""The MTP head: against transformers' layers, beside a policy that it must not change, and through checkpoints."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness import mtp_oracle, oracle
from harness.models import tiny_checkpoint
from harness.ranks import run_ranks
from harness.training import grouped_sequences, layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.cli import main
from slimecp.errors import UsageError
from slimecp.trainer import Trainer
from slimecp.trainer.mtp import MtpHead
from slimecp.weights.check import check_start
from slimecp.weights.critic import check_critic_start
from slimecp.weights.start import find_start
from tests.weights.folders import assert_same_bits, read_tensors, rewritten

HELD = ("--mtp-num-layers", 1)
TRAINED = (*HELD, "--enable-mtp-training")
LORA = ("--lora-rank", 4, "--target-modules", "all-linear")
TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2}
PLAIN = random_sequences(shapes=[(5, 30), (40, 1), (1, 1), (3, 17), (1, 2), (13, 47), (9, 5), (2, 22)])
UNEVEN = random_sequences(shapes=[(5, 40), (1, 44), (30, 12)])  # three micro-batches, for two replicas
# Prefixes of one token and of many, with labels inside them, and a sample that ends where its siblings part.
GROUPED = grouped_sequences([(21, [9, 1, 0]), (1, [6, 3]), (34, [2, 12, 5])], scored_prefix=7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("mtp"), "qwen3_5_text", mtp=True, **TWO_LAYERS)


def weights_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.named_weights()}


def part(weights, head):
    return {name: tensor for name, tensor in weights.items() if ("mtp" in name) == head}


def step_with_and_without(with_head, without, sequences):
    losses, per_label = [], MtpHead.per_label

    def noting(*arguments):
        values = per_label(*arguments)
        losses.append(values["loss"].tolist())
        return values

    trainer, plain = Trainer(with_head), Trainer(without)
    with mock.patch.object(MtpHead, "per_label", noting):
        metrics = train_rollout(trainer, with_head, sequences).steps[0]
    trainer.offload()  # as for a colocated sync
    weights = weights_of(trainer)
    trainer.onload()
    plain_metrics = train_rollout(plain, without, sequences).steps[0]
    assert plain_metrics == {name: value for name, value in metrics.items() if "mtp" not in name}
    assert_same_bits(part(weights, head=False), weights_of(plain))
    return metrics, weights, losses if trainer._groups.tp.rank() == 0 else []


# With three replicas, the order in which a sum is taken depends on where the optimizer cuts the weights.
JOBS = {
    "TP2 x CP2, shared prefixes": (
        *("qwen3_5", {"tp": 2, "cp": 2, "sp": True}, GROUPED),
        "--share-prefixes on --recompute-granularity full --log-probs-chunk-size 16",
    ),
    "PP2 x EP2, replay, an empty micro-batch": (
        *("qwen3_5_moe", {"pp": 2, "dp": 2, "ep": 2}, UNEVEN),
        "--use-routing-replay --recompute-granularity auto --max-tokens-per-gpu 60",
    ),
    "CP3, Qwen3-Next, shared prefixes": ("qwen3_next", {"cp": 3}, GROUPED, "--share-prefixes on"),
    "TP2 x CP2, MiMo, shared prefixes": ("mimo", {"tp": 2, "cp": 2, "sp": True}, GROUPED, "--share-prefixes on"),
    "TP2, tied, LoRA": ("qwen3_5_text", {"tp": 2}, PLAIN, "--lora-rank 4 --target-modules all-linear"),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_head_learns_as_defined_and_the_policy_as_without_it(tmp_path, job):
    family, layout, sequences, more = JOBS[job]
    folder = tiny_checkpoint(tmp_path, family, mtp=True, tie_word_embeddings="tied" in job, **TWO_LAYERS)
    flags = (*oracle.FLAGS, *layout_flags(**layout), *more.split())
    trained = (*TRAINED, "--mtp-loss-scaling-factor", 0.8)
    configs = [trainer_config(folder, *flags, *own, batch=len(sequences)) for own in (trained, ())]
    results = run_ranks(configs[0].world_size, step_with_and_without, *configs, sequences)
    (metrics, weights, _), by_micro_batch = results[0], [each for *_, own in results for each in own]
    assert [] in by_micro_batch or "empty" not in job
    losses = [loss for each in by_micro_batch for loss in each]
    expected, expected_losses, accuracy = mtp_oracle.step(folder, sequences, scale=0.8)
    assert sorted(losses) == pytest.approx(sorted(expected_losses.tolist()), abs=1e-4)
    assert metrics["train/mtp_loss"] == metrics["train/mtp_1_loss"] == pytest.approx(expected.losses[0], abs=1e-5)
    assert metrics["train/mtp_accuracy"] == pytest.approx(accuracy)
    assert metrics["train/mtp_grad_norm"] == pytest.approx(expected.grad_norms[0], rel=1e-4)
    assert min(metrics["train/mtp_grad_norm"], metrics["train/grad_norm"]) > oracle.CLIP
    oracle.assert_same_change(part(read_tensors(folder), head=True), part(weights, head=True), expected.weights)


def test_a_head_learns_the_tokens_while_the_policy_is_frozen(folder):
    config = trainer_config(folder, *TRAINED, "--only-train-params-name-list", "^mtp", "--lr", 0.02, batch=2)
    sequences = random_sequences(shapes=[(3, 9), (4, 8)])

    def job():
        trainer = Trainer(config)
        steps = [train_rollout(trainer, config, sequences, number).steps[0] for number in range(10)]
        return [step["train/mtp_accuracy"] for step in steps], weights_of(trainer)

    [(accuracies, weights)] = run_ranks(1, job)
    assert accuracies[0] < 0.2 < 0.9 < accuracies[-1]
    assert_same_bits(part(weights, head=False), part(read_tensors(folder), head=False))


def test_a_head_that_is_not_finite_skips_only_its_own_step(folder, tmp_path):
    broken = rewritten(folder, tmp_path / "broken", lambda old: old | {"mtp.norm.weight": torch.full((32,), math.inf)})
    configs = [trainer_config(broken, *oracle.FLAGS, *own) for own in (TRAINED, ())]
    [(metrics, weights, _)] = run_ranks(1, step_with_and_without, *configs, PLAIN)
    assert (metrics["train/skipped"], metrics["train/mtp_skipped"]) == (0, 1)
    assert_same_bits(part(weights, head=True), part(read_tensors(broken), head=True))


@pytest.mark.parametrize("adapters", [(), LORA], ids=["whole", "LoRA"])
def test_the_head_is_saved_resumed_and_exported(folder, tmp_path, adapters):
    def rollout(number, head, load, save):
        """A job that goes on for one rollout."""
        places = ("--save", tmp_path / save, *(("--load", tmp_path / load) if load else ()))
        reference = () if adapters else ("--ref-update-interval", 1)
        config = trainer_config(folder, *oracle.FLAGS, *layout_flags(pp=2), *adapters, *reference, *head, *places)
        check_start(config, find_start(config))
        dist.barrier()
        trainer = Trainer(config)
        train_rollout(trainer, config, PLAIN, number)
        trainer.save(number)
        return trainer, config

    def jobs():
        rollout(0, (), None, "headless")
        trainer, config = rollout(1, TRAINED, "headless", "trained")
        trainer.save_hf(str(tmp_path / "from_job"))
        saved = weights_of(trainer)
        train_rollout(trainer, config, PLAIN, 2)
        later = [weights_of(rollout(2, head, "trained", f"later{len(head)}")[0]) for head in (TRAINED, HELD, ())]
        return saved, weights_of(trainer), later

    saved, unbroken, (resumed, held, headless) = run_ranks(2, jobs)[0]
    original, head = part(read_tensors(folder), head=True), part(saved, head=True)
    assert not [name for name in original if torch.equal(head[name], original[name])]
    assert_same_bits(resumed, unbroken)
    assert_same_bits(held, unbroken | head)
    assert_same_bits(headless, part(unbroken, head=False))
    for name, expected in [("trained", head), ("later2", head), ("later0", original)]:
        assert main(["export", str(tmp_path / name), str(tmp_path / f"{name}_export")]) == 0
        assert_same_bits(part(read_tensors(tmp_path / f"{name}_export"), head=True), expected)
    assert_same_bits(read_tensors(tmp_path / "from_job"), read_tensors(tmp_path / "trained_export"))


def test_only_the_model_that_the_job_starts_from_needs_a_whole_head(folder, tmp_path):
    def check(model, *flags, reference=None):
        config = trainer_config(model, *TRAINED, *flags, reference=reference)
        check_start(config, start := find_start(config))
        return config, start

    headless = rewritten(folder, tmp_path / "headless", lambda old: part(old, head=False))
    with pytest.raises(UsageError, match="headless has no MTP head"):
        check(headless)
    with pytest.raises(UsageError, match=r"mtp\.norm\.weight is missing"):
        check(rewritten(folder, tmp_path / "part", lambda old: {n: t for n, t in old.items() if "mtp.norm" not in n}))
    job = check(folder, "--use-kl-loss", "--advantage-estimator", "ppo", reference=headless)
    assert "new value head" in check_critic_start(*job)


def test_flags_that_cannot_work_are_refused(folder, tmp_path):
    for model, flags, message in [
        (folder, ["--enable-mtp-training"], "needs --mtp-num-layers 1"),
        (folder, ["--mtp-num-layers", 2], "at most 1"),
        (folder, [*TRAINED, "--freeze-params-name-list", "mtp"], "freezes the whole MTP head"),
        (tiny_checkpoint(tmp_path, "llama"), HELD, "a llama model has no MTP head"),
    ]:
        with pytest.raises(UsageError, match=message):
            trainer_config(model, *flags)
