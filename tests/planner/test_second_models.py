"""What a critic and a teacher add to a plan."""

import pytest

from slimecp.planner.plan import make_plan

JOB = "--context-parallel-size 4 --recompute-granularity full --rollout-max-context-len 32768"
PPO = "--advantage-estimator ppo"


def test_a_critic_costs_the_host_when_the_roles_take_turns_and_else_the_gpu(config_for):
    alone, parked, turns, both = (
        make_plan(config_for("4B", JOB, flags)) for flags in ("", "--offload-train", PPO, f"{PPO} --no-offload-train")
    )
    assert turns.peak == alone.peak
    assert turns.stages[0].host_bytes == 2 * parked.stages[0].host_bytes > 0
    step = alone.stages[0].phases["backward"]
    assert both.peak - alone.peak == step.weights + step.gradients + step.optimizer
    assert both.stages[0].host_bytes == 0
    assert both.time.parts.critic > alone.time.seconds
    assert turns.time.seconds > both.time.seconds == pytest.approx(alone.time.seconds + both.time.parts.critic)


def test_a_teacher_waits_on_the_host(config_for):
    teacher = "--use-opd --opd-type megatron --opd-teacher-load anywhere"
    alone, taught = (make_plan(config_for("4B", JOB, flags)) for flags in ("", teacher))
    assert taught.peak == alone.peak
    assert taught.stages[0].host_bytes == alone.stages[0].phases["backward"].weights
