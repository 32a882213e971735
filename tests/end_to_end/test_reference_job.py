"""The 27B launcher's flags, with only sizes, paths and plugins replaced, live against SGLang."""

import sys

import pytest

from harness.jobs import GAP, TRAIN, TRAIN_ASYNC, run, series
from harness.recipes import LAUNCHER, ROLLOUTS, scaled_down, separate_gpus


def assert_trained(folder):
    metrics = folder / "run/metrics.jsonl"
    assert [norm > 0 for norm in series(metrics, "train/grad_norm")] == [True] * ROLLOUTS
    assert (folder / "run/latest_checkpointed_iteration.txt").read_text() == str(ROLLOUTS - 1)
    return series(metrics, GAP)


@pytest.mark.slow
def test_colocated_with_triton_kernels_through_ray_job_submit(checkpoint, tmp_path):
    model = checkpoint("qwen3_5", mtp=True, linear_num_key_heads=1, linear_num_value_heads=1)  # the interpreter is slow
    run(tmp_path, "bash", LAUNCHER, *scaled_down(tmp_path, model, "--gdn-backend", "triton"))
    assert max(assert_trained(tmp_path)) <= 1e-3
    for name in ("train/mtp_loss", "rollout/spec_accept_length"):
        assert len(series(tmp_path / "run/metrics.jsonl", name)) == ROLLOUTS


@pytest.mark.slow
def test_separate_gpus_with_the_engines_experts_replayed(checkpoint, tmp_path):
    model = checkpoint("qwen3_5_moe")
    flags = separate_gpus(scaled_down(tmp_path, model, "--expert-model-parallel-size", "2"))
    replay = "--use-rollout-routing-replay --rollout-data-postprocess-path harness.noisy_router.hook"
    control = "--use-kl-loss --kl-loss-type k2 --kl-loss-coef 0"  # the reference starts equal, but routes freely
    run(tmp_path, *TRAIN, *flags, *replay.split(), *control.split(), "--rollout-temperature", 0.7)
    assert max(assert_trained(tmp_path)) <= 1e-4
    assert min(series(tmp_path / "run/metrics.jsonl", "train/routing_mismatch")) > 0.5
    assert series(tmp_path / "run/metrics.jsonl", "train/kl_loss")[0] > 1e-3


@pytest.mark.slow
def test_asynchronous_with_partial_rollouts_and_two_engines(checkpoint, tmp_path):
    flags = separate_gpus(scaled_down(tmp_path, checkpoint("qwen3_5")))
    run(tmp_path, *TRAIN_ASYNC, *flags, "--partial-rollout", "--rollout-num-gpus", 2)
    first, *later = assert_trained(tmp_path)
    assert first <= 1e-3 < min(later)  # each later rollout was generated one update ago


@pytest.mark.slow
def test_a_context_parallel_group_across_two_ray_nodes(checkpoint, tmp_path):
    nodes = ("--actor-num-nodes", "2", "--actor-num-gpus-per-node", "1")
    flags = separate_gpus(scaled_down(tmp_path, checkpoint("qwen3_5"), *nodes))
    run(tmp_path, sys.executable, "-m", "slimecp.cluster.head", "--num-nodes", 2, "--", *TRAIN, *flags)
    assert max(assert_trained(tmp_path)) <= 1e-3
