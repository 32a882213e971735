import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from slimecp.config import parse_config
from slimecp.errors import JobError
from slimecp.planner.plan import make_plan
from slimecp.trainer import cache
from slimecp.trainer.meter import Meter, reading_metrics

JOB = ("9B", "--tensor-model-parallel-size 2 --rollout-max-context-len 8192")


def cpu_meter(flags):
    return Meter(replace(parse_config(flags, "plan"), device="cpu"))


def failure(flags, phase, tokens):
    meter = cpu_meter(flags)
    with pytest.raises(JobError) as raised, meter.phase(phase):
        if tokens:
            meter.start_micro_batch(tokens)
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")
    return str(raised.value), [found.split() for found in re.findall(r"\n  (--.*?)  \(", str(raised.value))]


def plan_of(*flags):
    return make_plan(parse_config([word for part in flags for word in part], "plan"))


def test_running_out_names_changes_that_lower_a_peak_which_was_planned_to_fit(flags_for):
    flags = flags_for(*JOB)
    message, suggestions = failure(flags, "actor_train", 8000)
    assert message.startswith("out of memory in phase actor_train on a micro-batch of 8,000 tokens")
    assert "Tried to allocate 2.00 GiB" in message
    assert plan_of(flags).fits
    assert suggestions
    assert all(plan_of(flags, suggestion).peak < 0.9 * plan_of(flags).peak for suggestion in suggestions)


def test_advice_is_for_the_sample_that_failed_if_it_is_longer_than_the_flags_say(flags_for):
    flags = flags_for(*JOB)
    message, suggestions = failure(flags, "actor_train", 100_000)
    assert "a sample is longer than they say" in message
    assert suggestions
    assert all(plan_of(flags, suggestion, ["--rollout-max-context-len", "100000"]).fits for suggestion in suggestions)


def test_running_out_outside_a_micro_batch(flags_for):
    message, suggestions = failure(flags_for(*JOB), "optimizer", 0)
    assert message.startswith("out of memory in phase optimizer. ")
    assert suggestions


def test_each_phase_has_its_own_peak(flags_for):
    meter = cpu_meter(flags_for(*JOB))
    with meter.phase("large"):
        torch.ones(1 << 26)
    with meter.phase("small"):
        meter.start_micro_batch(1)
    metrics = reading_metrics([meter.take_readings()])
    assert metrics["memory/large_peak_gib"] - metrics["memory/small_peak_gib"] == pytest.approx(0.25, abs=0.05)
    assert 0 < metrics["memory/reserved_mean_gib"] <= metrics["memory/reserved_max_gib"]
    assert 0 < metrics["memory/reserved_p99_gib"] <= metrics["memory/reserved_max_gib"]
    assert 1e-5 < metrics["perf/peak_tflops"] < 100


@pytest.mark.parametrize(("flags", "releases"), [("", 2), ("--empty-cache-interval 0", 0)])
def test_caches_are_released_on_a_schedule(config_for, flags, releases):
    interval = config_for("4B", flags).cluster.empty_cache_interval
    with mock.patch.object(cache.gc, "collect") as collect:
        for steps_done in range(1, 26):
            cache.release_cache_if_due(steps_done, interval)
    assert collect.call_count == releases
