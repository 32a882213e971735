"""The 27B launcher's flags, with only sizes, paths and plugins replaced, live against SGLang."""

import os
import subprocess
import sys

import pytest
import yaml

from tests.end_to_end.jobs import GAP, PLUGINS, ROOT, TRAIN, TRAIN_ASYNC, run, series, write_rows

LAUNCHER = ROOT / "scripts/run-qwen3.5-27B-128k.sh"
ROLLOUTS = 4


def scaled_down(folder, model, *extra):
    write_rows(folder / "prompts.jsonl", [{"prompt": f"Say {row}", "label": "0"} for row in range(20)])
    (folder / "custom.yaml").write_text(yaml.safe_dump({"max_turns": 2}))
    flags = f"""
        --device cpu --hf-checkpoint {model} --prompt-data prompts.jsonl --load run --save run
        --num-layers 4 --hidden-size 32 --num-attention-heads 4 --num-query-groups 2 --kv-channels 16
        --vocab-size 263 --rotary-base 10000 --ffn-hidden-size 64
        --actor-num-nodes 1 --actor-num-gpus-per-node 2 --tensor-model-parallel-size 1
        --pipeline-model-parallel-size 1 --context-parallel-size 2 --rollout-num-gpus 1 --rollout-num-gpus-per-engine 1
        --num-rollout {ROLLOUTS} --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 4
        --over-sampling-batch-size 3 --rollout-max-response-len 6 --rollout-max-context-len 64 --lr 1e-3
        --custom-generate-function-path {PLUGINS}.converse --custom-rm-path {PLUGINS}.odd_share
        --custom-config-path custom.yaml
    """
    return [*flags.split(), *extra]


def separate_gpus(flags):
    listing = subprocess.check_output(["bash", LAUNCHER, *flags], env=os.environ | {"DRY_RUN": "1"}, text=True)
    return [word for word in listing.splitlines()[1:] if word != "--colocate"]


def assert_trained(folder):
    metrics = folder / "run/metrics.jsonl"
    assert [norm > 0 for norm in series(metrics, "train/grad_norm")] == [True] * ROLLOUTS
    assert (folder / "run/latest_checkpointed_iteration.txt").read_text() == str(ROLLOUTS - 1)
    return series(metrics, GAP)


def test_colocated_with_triton_kernels_through_ray_job_submit(checkpoint, tmp_path):
    model = checkpoint("qwen3_5", linear_num_key_heads=1, linear_num_value_heads=1)  # the interpreter is slow
    run(tmp_path, "bash", LAUNCHER, *scaled_down(tmp_path, model, "--gdn-backend", "triton"))
    assert max(assert_trained(tmp_path)) <= 1e-3


@pytest.mark.slow
def test_separate_gpus_with_experts(checkpoint, tmp_path):
    model = checkpoint("qwen3_5_moe")
    flags = separate_gpus(scaled_down(tmp_path, model, "--expert-model-parallel-size", "2"))
    run(tmp_path, *TRAIN, *flags, "--rollout-temperature", 0.7)
    assert max(assert_trained(tmp_path)) <= 1e-3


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
