"""PPO's two trainers against transformers, and their joint checkpoints."""

import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from harness import oracle, ppo_oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, trainer_config
from slimecp.batch import with_columns
from slimecp.errors import UsageError
from slimecp.losses.hooks import LossHooks
from slimecp.packing import pack_rollout
from slimecp.plugins.trainer_hooks import load_trainer_hooks
from slimecp.trainer.actor_critic import ActorWithCritic
from slimecp.trainer.ranks import from_all_ranks
from slimecp.weights import checkpoint_folder
from slimecp.weights.critic import check_critic_start
from slimecp.weights.start import find_start

SEQUENCES = random_sequences(shapes=[(5, 40), (20, 1), (1, 1), (3, 30), (1, 2), (13, 37), (9, 20), (2, 22)])
CRITIC = {"lr": 0.02, "gamma": 0.95, "lambd": 0.8, "clip": 0.05}
PPO = ["--advantage-estimator", "ppo", "--critic-lr", 0.02, "--gamma", 0.95, "--lambd", 0.8, "--value-clip", 0.05]
KL_COEF = 0.2


def train(pair, config, sequences, rollout_id=0):
    """What the loop does, with a collective in place of the driver."""

    def annotated(steps, annotate):
        answers = from_all_ranks((pair.data_parallel_rank, annotate(steps)))
        return with_columns(steps, next(each for rank, each in answers if each and rank == pair.data_parallel_rank))

    steps = pack_rollout(sequences, config)[pair.data_parallel_rank]
    if config.algorithm.kl_coef:
        steps = annotated(steps, pair.annotate)
    steps = annotated(steps, pair.annotate_values)
    return pair.train_critic(rollout_id, steps), pair.train(rollout_id, steps)


def weights_of(pair):
    return [{name: each.clone() for name, each in role.named_weights()} for role in (pair.critic, pair)]


@pytest.mark.parametrize(
    ("family", "shapes", "layout"),
    [
        ("qwen3_5", {}, {"tp": 2, "cp": 2, "sp": True}),
        ("qwen3_5_text", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2}),
        ("qwen3_5_moe", {}, {"dp": 2, "ep": 2}),
    ],
)
def test_one_rollout_of_both_roles_equals_transformers(checkpoint, monkeypatch, family, shapes, layout):
    folder, reference = checkpoint(family, **shapes), checkpoint(family, seed=1, **shapes)
    flags = (*oracle.FLAGS, *PPO, "--kl-loss-coef", 0, "--kl-coef", KL_COEF, "--kl-loss-type", "k1", "--load", folder)
    config = trainer_config(
        folder, *flags, "--normalize-advantages", *layout_flags(**layout), reference=reference, batch=4, steps=2
    )

    def update():
        pair = ActorWithCritic(config, LossHooks())
        head = weights_of(pair)[0]["output_layer.weight"]
        reports = train(pair, config, SEQUENCES)
        assert all(each.untyped_storage().size() == 0 for each in pair.critic._model.parameters())
        return head, reports, weights_of(pair)

    head, reports, weights = run_ranks(config.world_size, update)[0]

    seeded = torch.randn(1, 32, generator=torch.Generator().manual_seed(config.rollout.seed))
    assert torch.equal(head, 0.02 * seeded)
    rewards = ppo_oracle.token_rewards(folder, reference, SEQUENCES, KL_COEF)
    steps = [SEQUENCES[:4], SEQUENCES[4:]]
    critic = ppo_oracle.train_critic(folder, head, steps, rewards, **CRITIC)
    monkeypatch.setattr(oracle, "KL_COEF", 0)
    actor = oracle.grpo(folder, reference, steps, advantages=oracle.whitened(critic.advantages, SEQUENCES))

    names = [("train/critic-value_loss", "train/critic-grad_norm"), ("train/loss", "train/grad_norm")]
    for report, expected, (loss, norm) in zip(reports, (critic, actor), names, strict=True):
        assert [step[loss] for step in report.steps] == pytest.approx(expected.losses, abs=1e-4, rel=1e-4)
        assert [step[norm] for step in report.steps] == pytest.approx(expected.grad_norms, rel=1e-3)
    clipped = [step["train/critic-value_clipfrac"] for step in reports[0].steps]
    assert clipped[0] == 0 < clipped[1]
    mean_value = float(oracle.mean_of_samples(critic.values, SEQUENCES))
    assert reports[0].rollout["rollout/values"] == pytest.approx(mean_value, abs=1e-5)
    oracle.assert_same_update(folder, weights[1], actor.weights)
    before = oracle.text_weights(load_reference(folder))
    before.pop("lm_head.weight", None)
    before |= {"output_layer.weight": head, "output_layer.bias": torch.zeros(1)}
    oracle.assert_same_change(before, weights[0], critic.weights)


@pytest.fixture
def configure(checkpoint, tmp_path):
    usual = (*PPO, "--lr", 0.01, "--save", tmp_path / "run", "--save-interval", 1, "--keep-last-checkpoints", 1)
    return lambda *flags: trainer_config(checkpoint("llama"), *usual, "--load", tmp_path / "run", *flags, batch=4)


def run(config, rollout_ids, killed_before=None):
    """Trains and saves. The last save stops short of the rename of the folder `killed_before`."""

    def work():
        pair, publish = ActorWithCritic(config, LossHooks()), checkpoint_folder.publish
        for rollout_id in rollout_ids:
            train(pair, config, random_sequences(rollout_id, [(3, 9), (4, 2)] * 2), rollout_id)
            pair.wait_for_save()
            if killed_before and rollout_id == rollout_ids[-1]:
                skipped = {"run": ("run", "run_critic"), "run_critic": ("run_critic",)}[killed_before]
                checkpoint_folder.publish = lambda root, *rest, skipped=skipped: (
                    root.name in skipped or publish(root, *rest)
                )
            pair.save(rollout_id)
        pair.wait_for_save()
        dist.barrier()
        return weights_of(pair)

    return run_ranks(config.world_size, work)[0]


@pytest.mark.slow
def test_a_kill_at_either_side_of_the_commit_resumes_both_roles_exactly(configure, tmp_path):
    whole = run(configure("--save", tmp_path / "whole", "--load", tmp_path / "whole"), range(4))

    run(configure("--async-save"), [0, 1], killed_before="run")
    assert find_start(configure()).first_rollout_id == 1
    run(configure(), [1, 2], killed_before="run_critic")
    assert find_start(configure()).first_rollout_id == 3
    assert checkpoint_folder.saved_ids(tmp_path / "run_critic") == [1]
    run(configure(), [3], killed_before="run")  # must not take the critic's checkpoint 2 for an unfinished one
    resumed = run(configure("--async-save"), [3])

    for expected, weights in zip(whole, resumed, strict=True):
        assert all(torch.equal(expected[name], weights[name]) for name in expected)
    for folder in ("run", "run_critic"):
        assert sorted(path.name for path in (tmp_path / folder).glob("iter_*")) == ["iter_0000003"]
        assert (tmp_path / folder / checkpoint_folder.LATEST_FILE).read_text() == "3"
    reshaped = run(configure(*layout_flags(tp=2)), [])
    assert all(torch.equal(whole[0][name], reshaped[0][name]) for name in whole[0])

    def start(*flags):
        return check_critic_start(config := configure(*flags), find_start(config))

    elsewhere = ("--save", tmp_path / "next")
    assert start(*elsewhere) == f"The critic resumes from {tmp_path}/run_critic/iter_0000003"
    assert start(*elsewhere, "--critic-load", tmp_path / "whole_critic").endswith("and a new optimizer")
    assert start(*elsewhere, "--critic-load", tmp_path / "whole").endswith("and a new value head")
    with pytest.raises(UsageError, match="whole_critic already holds the checkpoint iter_0000003 of another run"):
        start("--critic-save", tmp_path / "whole_critic")
    shutil.rmtree(tmp_path / "run_critic")
    with pytest.raises(UsageError, match="was saved together with a critic, which is not in"):
        start()


CALLS = []


def tripled(args, data):
    CALLS.append(data["log_probs"] is not None)
    data["returns"] = [torch.full_like(values, 3.0) for values in data["values"]]
    data["advantages"] = [returns - values for returns, values in zip(data["returns"], data["values"], strict=True)]


def first_token_by_four(args, rollout_id, data):
    for mask in data["loss_masks"]:
        mask[0], mask[1:] = 1, 0
    data["rollout_mask_sums"] = [4] * len(data["loss_masks"])


@pytest.mark.parametrize(
    ("flags", "value_loss", "policy_loss"),
    [
        (f"--custom-advantage-function-path {__name__}.tripled", 9, -3),
        (f"--custom-advantage-function-path {__name__}.tripled --rollout-data-postprocess-path HOOK", 9 / 4, -3 / 4),
        ("--rollout-data-postprocess-path HOOK --pipeline-model-parallel-size 2 --actor-num-gpus-per-node 2", 1, -0.5),
    ],
)
def test_both_roles_follow_the_hooks_which_run_once(checkpoint, flags, value_loss, policy_loss):
    words = flags.replace("HOOK", f"{__name__}.first_token_by_four").split()
    config = trainer_config(checkpoint("llama"), *PPO[:2], "--init-method-std", 0, *words, batch=2)
    sequences = [replace(each, reward=2.0) for each in (SEQUENCES[1], SEQUENCES[4])]

    def work():
        return train(ActorWithCritic(config, load_trainer_hooks(config)), config, sequences), CALLS

    (critic, actor), calls = run_ranks(config.world_size, work)[0]
    assert critic.steps[0]["train/critic-value_loss"] == pytest.approx(value_loss)
    assert actor.steps[0]["train/pg_loss"] == pytest.approx(policy_loss)
    assert calls == [True] * ("tripled" in flags)
