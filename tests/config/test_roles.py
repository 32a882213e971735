"""The critic's flags, and slime's YAML of roles."""

from pathlib import Path

import pytest

from slimecp.config.critic import critic_config
from slimecp.errors import UsageError
from tests.config.conftest import parse

PPO = "--advantage-estimator ppo --lr 1e-6 --save run --save-interval 1"


def with_roles(text, flags=""):
    Path("roles.yaml").write_text(text)
    return parse(f"{PPO} --megatron-config-path roles.yaml {flags}")


def critic_has(overrides):
    return f"megatron: [{{role: critic, overrides: {{{overrides}}}}}]"


def test_the_critic_inherits_what_its_flags_leave_alone(workspace):
    config = parse(f"{PPO} --critic-lr 1e-4 --critic-lr-warmup-iters 1 --weight-decay 0.3 --kl-coef 0.1 --gamma 0.9")
    actor, critic = config.optimizer, critic_config(config).optimizer
    assert (actor.lr, actor.warmup_steps, critic.lr, critic.warmup_steps, critic.weight_decay) == (
        1e-6,
        0,
        1e-4,
        1,
        0.3,
    )
    assert critic.lr_decay_iters == actor.lr_decay_iters
    assert critic_config(config).checkpoint.save == str(workspace / "run_critic")
    assert config.flat()["use_critic"] is True and not config.notices


def test_each_role_gets_its_own_overrides(workspace):
    config = with_roles("""
        megatron:
          - {name: default, role: actor, overrides: {lr: 3e-6, clip_grad: 5, lr_decay_iters: 77, save: a}}
          - {role: critic, args: {lambd: 0.5, save: c, load: c, num_nodes: 2, kl_coef: 0.5, colour: red}}
    """)
    critic = critic_config(config.with_length(1000))
    assert (config.optimizer.lr, config.optimizer.clip_grad, config.algorithm.lambd) == (3e-6, 5, 1)
    assert (critic.optimizer.lr, critic.optimizer.clip_grad, critic.algorithm.lambd) == (1e-6, 1, 0.5)
    assert config.optimizer.lr_decay_iters == 77 and critic.optimizer.lr_decay_iters >= 1000
    folders = config.checkpoint.save, critic.checkpoint.save, config.critic.critic_load
    assert folders == tuple(str(workspace / name) for name in "acc")
    assert config.flat()["colour"] == "red"
    assert [sum(key in each for each in config.notices) for key in ("num_nodes", "kl_coef", "colour")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("critic: {lr: 1}", "", "must hold `megatron:`"),
        ("megatron: [{role: judge}]", "", "must be actor or critic, not 'judge'"),
        ("megatron: [{role: actor}, {role: actor}]", "", "two entries for the actor"),
        ("megatron: [{role: critic, lr: 1}]", "", "'lr' belongs under `overrides`"),
        (critic_has("lr: fast"), "", "the critic's lr must be a finite number"),
        (critic_has("clip-grad: 2"), "", "must be written clip_grad"),
        (critic_has("lr: 1e-5"), "--critic-lr 1e-4", "but --critic-lr is"),
        (critic_has("context_parallel_size: 4"), "", "the critic's context_parallel_size is refused"),
        (critic_has("save: run"), "", "would overwrite the actor's checkpoints"),
        (critic_has("min_lr: 1"), "", "for the critic, --min-lr 1.0 exceeds"),
        (critic_has("lr_warmup_iters: 100000"), "", "for the critic, --lr-warmup-iters"),
        (critic_has(""), "--loss-type sft_loss", "trains a critic for advantages"),
    ],
)
def test_mistakes_are_named(text, flags, message):
    with pytest.raises(UsageError, match=message):
        with_roles(text, flags)
