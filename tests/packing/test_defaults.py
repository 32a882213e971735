"""Packing where no flag says how."""

import numpy as np
import pytest

from harness.shapes import qwen35_shapes
from harness.training import grouped_sequences, layout_flags
from slimecp.packing import pack_rollout
from slimecp.planner.estimate import GIB, Estimator
from slimecp.planner.flops import forward_flops
from slimecp.planner.pipeline import run_in_order
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_json, plan_text
from slimecp.planner.workload import Workload
from tests.packing.test_steps import indices, sequences

CUSTOM_LOSS = "--loss-type custom_loss --custom-loss-function-path some.loss"
REDUCER = "--custom-pg-loss-reducer-function-path some.reducer"


def sizes(step):
    return [sum(batch.lengths) - sum(batch.shared) for batch in step.micro_batches]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--rollout-max-context-len 400", [400] * 2),
        ("--rollout-max-prompt-len 100 --rollout-max-response-len 200", [300, 300, 200]),
        ("--rollout-max-context-len 400 --use-dynamic-batch-size --micro-batch-size 1", [400] * 2),
        ("--rollout-max-context-len 400 --max-tokens-per-gpu 200", [200] * 4),
        ("--rollout-max-context-len 400 --micro-batch-size 1", [100] * 8),
        ("--rollout-max-context-len 400 --micro-batch-size 8", [800]),
        (f"--rollout-max-context-len 400 {CUSTOM_LOSS}", [100] * 8),
        (f"--rollout-max-context-len 400 {REDUCER}", [100] * 8),
        (f"--rollout-max-context-len 400 {CUSTOM_LOSS} --use-dynamic-batch-size", [400] * 2),
    ],
)
def test_the_flags_decide_what_a_micro_batch_holds(configure, flags, expected):
    ((step,),) = pack_rollout(sequences([100] * 8), configure(f"--global-batch-size 8 {flags}"), 80 * GIB)
    assert sizes(step) == expected


def test_the_user_hears_why_a_job_does_not_pack(configure):
    assert "Each sample is a micro-batch" in str(configure(CUSTOM_LOSS).notices)
    assert "Each sample is a micro-batch" not in str(configure(f"{CUSTOM_LOSS} --micro-batch-size 1").notices)
    assert "--max-tokens-per-gpu" in configure("--micro-batch-size 1 --max-tokens-per-gpu 9").notices[0]


def test_with_no_stated_context_packs_stop_short_of_the_models_limit(configure, caplog):
    config = configure("--global-batch-size 65 --recompute-granularity auto")
    ((step,),) = pack_rollout(sequences([1024] * 64 + [20_000]), config, 80 * GIB)
    assert sorted(sizes(step)) == [*[16_384] * 4, 20_000]
    assert "exceed the budget" not in caplog.text


@pytest.mark.parametrize("gib", [24, 40, 80])
def test_packs_fit_the_card_even_if_the_context_does_not(configure, gib):
    config = configure(f"--global-batch-size 512 --rollout-max-context-len 262144 --gpu-memory-gib {gib}")
    plan = make_plan(config)
    ((step,),) = pack_rollout(sequences([256] * 512), config, gib * GIB)
    assert not plan.fits and plan.budget - 256 < max(sizes(step)) <= plan.budget
    assert f"shorter samples are packed to {plan.budget:,}" in plan_text(plan)
    (stage,) = Estimator(config, gib * GIB).stages(config, Workload.of_lengths(step.micro_batches[0].lengths))
    assert 0.85 * gib * GIB < stage.peak <= 0.95 * gib * GIB


def test_where_nothing_fits_each_sample_is_alone(configure):
    ((step,),) = pack_rollout(sequences([5] * 4), configure("--global-batch-size 4"), GIB)
    assert indices(step) == [[0], [1], [2], [3]]


def test_tiny_samples_count_as_the_state_that_each_holds(configure):
    ((step,),) = pack_rollout(
        sequences([2] * 512), configure("--global-batch-size 512 --rollout-max-context-len 16384")
    )
    assert list(map(len, indices(step))) == [256, 256]


def test_ranks_get_even_work_from_few_packs(configure):
    lengths = np.random.default_rng(0).lognormal(8, 0.8, 250).astype(int).tolist()
    config = configure("--actor-num-gpus-per-node 8 --global-batch-size 250 --rollout-max-context-len 131072")
    steps = [step for (step,) in pack_rollout(sequences(lengths), config)]
    work = [
        sum(forward_flops(config.architecture, n, n - 1) for b in s.micro_batches for n in b.lengths) for s in steps
    ]
    assert max(work) / np.mean(work) < 1.01
    assert {len(step.micro_batches) for step in steps} in ({1}, {2})


@pytest.mark.parametrize(("length", "size", "count"), [(4, 64, 4), (1024, 1024, 24)])
def test_a_pipeline_gets_enough_micro_batches_but_none_that_the_host_cannot_feed(configure, length, size, count):
    flags = "--actor-num-gpus-per-node 4 --pipeline-model-parallel-size 4 --rollout-max-context-len 262144"
    ((step,),) = pack_rollout(sequences([length] * size), configure(f"{flags} --global-batch-size {size}"))
    assert len(step.micro_batches) == count
    assert count == 4 or run_in_order(sizes(step), [1] * 4).idle < 0.2


def test_a_group_shares_its_prompt(configure):
    config = configure("--global-batch-size 8 --rollout-max-context-len 140")
    ((step,),) = pack_rollout(grouped_sequences([(100, [10] * 4)] * 2), config)
    assert [batch.shared for batch in step.micro_batches] == [[0, 100, 100, 100]] * 2


def test_the_plan_says_what_a_given_micro_batch_size_costs(configure, tmp_path):
    layout = " ".join(map(str, layout_flags(4, 2, 8, sp=True)))
    job = f"--hf-checkpoint {qwen35_shapes(tmp_path, '27B')} {layout} --rollout-max-context-len 131072"
    packed, single = (
        make_plan(configure(f"{job} --recompute-granularity auto --n-samples-per-prompt 8 {more}"))
        for more in ("", "--micro-batch-size 1")
    )
    assert plan_json(packed)["unpacked_cost"] is None and "--micro-batch-size" not in plan_text(packed)
    cost = plan_json(single)["unpacked_cost"]
    assert cost["sample_len"] == 8192 and 2 < cost["seconds"] / cost["packed_seconds"] < 6
    assert (
        f"--micro-batch-size 1 makes a step an estimated {cost['seconds'] / cost['packed_seconds']:.2f}x"
        in plan_text(single)
    )


def test_the_plan_counts_on_no_shared_prompt_that_no_flag_gave(configure):
    flags = "--rollout-max-context-len 4096 --n-samples-per-prompt 8 --max-tokens-per-gpu 8192"
    given, derived = (make_plan(configure(f"{flags} {more}")) for more in ("--rollout-max-prompt-len 4000", ""))
    assert (plan_json(given)["shared_prompt_tokens"], plan_json(derived)["shared_prompt_tokens"]) == (4000, 0)
