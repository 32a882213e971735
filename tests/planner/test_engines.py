"""The planner's figures for engines, and the traced size of a weight sync."""

import pytest

from benchmarks.weight_sync import COLOCATED, SEPARATE, trace_sync
from slimecp.planner.engine_cache import EngineCache
from slimecp.planner.engine_weights import engine_weight_bytes
from slimecp.planner.estimate import GIB
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_json, plan_text
from slimecp.planner.weight_sync import bucket_bytes

# The 27B's, from its config.json: 16 layers of 4 KV heads of 256, and 48 layers of 48 states of 128 x 128.
TOKEN = 16 * 2 * 4 * 256 * 2
STATE = 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2)


@pytest.mark.parametrize("job", [COLOCATED, SEPARATE], ids=["colocated", "separate"])
def test_the_reference_job_syncs_in_100_collectives(config_for, job):
    trace = trace_sync(config_for("27B", job))
    assert trace.collectives <= 100
    assert trace.tensors == 851
    assert 8 * trace.bytes_between_stages < 1.15 * 53.8e9  # a node's eight ranks move each byte once between them


def test_a_sync_to_fp8_engines_moves_little_more_than_half(config_for):
    config = config_for("27B", f"{COLOCATED} --sglang-quantization fp8 --gdn-backend triton")
    trace = trace_sync(config, capability=(10, 0))  # packed scales are the larger
    assert engine_weight_bytes(config) < trace.bytes_sent < 0.56 * 53.8e9
    assert 8 * trace.bytes_between_stages < 1.15 * trace.bytes_sent  # so they were quantised before the gathering


def test_buckets_grow_into_free_memory_unless_their_size_is_given(config_for):
    assert [bucket_bytes(config_for("27B"), free * GIB) / GIB for free in (1, 15, 70)] == [0.5, 1, 2]
    assert bucket_bytes(config_for("27B", "--update-weight-buffer-size", GIB // 2), 70 * GIB) == GIB // 2


@pytest.mark.parametrize(
    ("flags", "ratio"),
    [
        ("--rollout-max-context-len 131072", 5 * STATE / (65536 * TOKEN)),
        ("--rollout-max-context-len 131072 --sglang-disable-overlap-schedule", 3 * STATE / (65536 * TOKEN)),
        ("--rollout-max-context-len 16384", 5 * STATE / (8192 * TOKEN)),
        ("--rollout-max-context-len 1048576", 0.05),
        ("--rollout-max-context-len 512", 4),
        ("--rollout-max-response-len 512", 0.9),  # the prompts may be long
        ("", None),
    ],
)
def test_the_states_share_of_the_cache_follows_the_length(config_for, flags, ratio):
    assert EngineCache.of(config_for("27B", flags)).derived_ratio() == pytest.approx(ratio, abs=1e-3)


def test_the_plan_says_how_many_samples_an_engine_holds_and_how_long_a_sync_takes(config_for):
    def figures(flags=""):
        return plan_json(make_plan(config_for("27B", COLOCATED, "--sglang-mem-fraction-static 0.8", flags)))

    room = 4 * 0.8 * 80 * GIB - 53.8e9
    assert (
        figures("--sglang-mamba-full-memory-ratio 0.9")["engine_full_length_samples"] == room / 1.9 // 131072 // TOKEN
    )
    assert figures()["engine_full_length_samples"] == 21
    assert figures("--sglang-max-running-requests 8")["engine_full_length_samples"] == 8
    text = plan_text(make_plan(config_for("27B", COLOCATED)))
    assert "full-length sample(s) at once on its 4 GPU(s)" in text and "Weight sync  an estimated" in text
    assert "Engine  " not in plan_text(make_plan(config_for("27B", "--debug-train-only")))


@pytest.mark.parametrize("engines", ["--colocate", "--rollout-num-gpus 3"])
def test_a_job_does_not_fit_while_an_engine_cannot_hold_one_sample(config_for, engines):
    layout = "--actor-num-nodes 8 --tensor-model-parallel-size 4 --context-parallel-size 8 --sequence-parallel"
    job = ("27B", layout, "--recompute-granularity full --rollout-max-context-len 131072")
    assert make_plan(config_for(*job)).fits  # which says nothing of engines
    job += (engines, "--sglang-mem-fraction-static 0.7")
    plan = make_plan(config_for(*job))
    assert (plan.trainer_fits, plan_json(plan)["fits"]) == (True, False)
    assert "an engine cannot hold one sample of 131,072" in plan_text(plan) and "Fits" not in plan_text(plan)
    assert plan.suggestions[0].flags.startswith("--rollout-num-gpus-per-engine 2")
    assert all(make_plan(config_for(*job, each.flags)).fits for each in plan.suggestions)
    assert make_plan(config_for(*job, "--rollout-max-context-len", plan.longest_context)).fits


def test_the_plan_says_what_routing_replay_pins_on_an_engines_host(config_for):
    def plan(flags):
        return make_plan(config_for("35B-A3B", COLOCATED, "--expert-model-parallel-size 8", flags))

    replaying = plan("--use-rollout-routing-replay --sglang-max-total-tokens 1048576")
    assert plan_json(replaying)["engine_routing_host_gib"] == 1.25  # 40 layers of 8 experts, in int32
    assert "Routing replay pins 1.2 GiB of host memory" in plan_text(replaying)
    assert "engine_routing_host_gib" not in plan_json(plan(""))
