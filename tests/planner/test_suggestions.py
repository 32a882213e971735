import random
from contextlib import suppress
from dataclasses import replace
from itertools import product

import pytest

from harness.training import layout_flags
from slimecp.config import parse_config
from slimecp.errors import UsageError
from slimecp.planner.estimate import Estimator
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_text

REFERENCE = (
    "--actor-num-nodes 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --context-parallel-size 8"
)
CHOICES = [
    ["", "--sequence-parallel"],
    [
        *("", "--recompute-method block --recompute-num-layers 3", "--recompute-granularity selective"),
        "--recompute-granularity auto",
        *(
            f"--recompute-granularity full {more}"
            for more in ("", "--recompute-num-layers 4", "--recompute-method block")
        ),
    ],
    ["", "--micro-batch-size 6", *(f"--use-dynamic-batch-size --max-tokens-per-gpu {n}" for n in (4000, 100_000))],
    ["", "--rollout-max-context-len 131072", "--rollout-max-context-len 1000000", "--rollout-max-response-len 8192"],
    ["", "--rollout-batch-size 48", "--rollout-batch-size 24 --n-samples-per-prompt 4 --global-batch-size 48"],
    ["", "--use-precision-aware-optimizer", "--optimizer-cpu-offload", "--exp-avg-dtype fp32"],
    ["", "", "--colocate", "--colocate --no-offload-train", "--colocate --no-offload-rollout"],
    ["", "", "--decoder-last-pipeline-num-layers 6", "--loss-type custom_loss --custom-loss-function-path a.b"],
    ["", "--gpu-memory-gib 40", "--gpu-memory-gib 141", "--log-probs-chunk-size 65536", "--use-kl-loss"],
]


def plan_of(*flags):
    return make_plan(parse_config(flags, "plan"))


@pytest.mark.slow
def test_every_suggestion_parses_and_is_enough_for_the_same_job(flags_for):
    draw, checked = random.Random(0), 0
    while checked < 60:
        size = draw.choice(["0.8B", "4B", "9B", "27B", "35B-A3B", "llama-3B"])
        sizes = [draw.choice([1, 1, 2, 4]) for _ in range(4)] + [draw.choice([1, 4]) if size == "35B-A3B" else 1]
        flags = flags_for(size, *layout_flags(*sizes), *map(draw.choice, CHOICES))
        try:
            plan = plan_of(*flags)
        except UsageError:
            continue
        for suggestion in plan.suggestions:
            changed = plan_of(*flags, *suggestion.flags.split())
            assert changed.fits, (flags, suggestion)
            assert changed.peak == pytest.approx(suggestion.peak, rel=0.01), (flags, suggestion)
            assert changed.context.length >= plan.context.length
            if "--rollout-batch-size" in flags:
                assert changed.config.rollout.global_batch_size == plan.config.rollout.global_batch_size
            checked += 1


@pytest.mark.parametrize(
    ("size", "flags", "mild"),
    [
        (
            "4B",
            "--rollout-max-context-len 4096 --use-dynamic-batch-size --max-tokens-per-gpu 16384",
            "--max-tokens-per-gpu 8192",
        ),
        ("27B", f"{REFERENCE} --recompute-granularity full --rollout-max-context-len 1048576", "--sequence-parallel"),
        ("4B", "--context-parallel-size 8 --rollout-max-context-len 262144", "--recompute-granularity auto"),
    ],
)
def test_the_fastest_change_comes_first_and_one_keeps_the_layout(flags_for, size, flags, mild):
    given = flags_for(size, flags)
    suggestions = [each for each in plan_of(*given).suggestions if not each.caveat]
    seconds = [plan_of(*given, *each.flags.split()).time.seconds for each in suggestions]
    assert seconds == sorted(seconds) == pytest.approx([each.seconds for each in suggestions])
    assert mild in [each.flags for each in suggestions]


@pytest.mark.parametrize("batch", ["", "--rollout-batch-size 4 --global-batch-size 4"])
def test_no_layout_that_fits_beats_the_one_named_fastest(flags_for, batch):
    given = flags_for("9B", *layout_flags(tp=4, pp=2, sp=True), "--rollout-max-context-len 65536", batch)
    plan = plan_of(*given, "--recompute-granularity", "full")
    assert plan.fits
    named = plan_of(*given, *plan.fastest.flags.split())
    assert named.fits
    assert named.time.seconds == pytest.approx(plan.fastest.seconds)
    assert named.time.seconds < plan.time.seconds
    assert named.fastest.flags == ""
    for tp, pp, cp in product([1, 2, 4, 8], repeat=3):
        with suppress(UsageError):
            other = [*layout_flags(tp, pp, cp), "--actor-num-gpus-per-node", 8, "--recompute-granularity", "auto"]
            config = parse_config([*given, *map(str, other)], "plan")
            stages = Estimator(config, plan.capacity).stages(config, plan.work)
            if max(stage.peak for stage in stages) <= plan.capacity:
                assert replace(plan, config=config, stages=stages).time.seconds > 0.98 * named.time.seconds


def test_more_gpus_are_asked_for_when_nothing_else_helps_and_lora_comes_last(flags_for):
    plan = plan_of(*flags_for("27B", *layout_flags(), "--rollout-max-context-len 4096"))
    *suggestions, lora = plan.suggestions
    assert lora.flags.startswith("--lora-rank") and "--actor-num" not in lora.flags
    assert f"{lora.flags}  # changes what is trained" in plan_text(plan)
    assert suggestions
    assert all("--actor-num-gpus-per-node" in suggestion.flags for suggestion in suggestions)


def test_the_search_stays_bounded_for_an_absurd_cluster(flags_for):
    assert plan_of(*flags_for("27B", "--actor-num-gpus-per-node", 1 << 40)).suggestions


def test_nothing_is_suggested_when_nothing_would_fit(flags_for):
    plan = plan_of(*flags_for("0.8B", "--gpu-memory-gib 1"))
    assert (plan.fits, plan.longest_context, plan.suggestions) == (False, 0, [])
