"""A short job whose trainer and SGLang share one card: memory changes hands, and weights cross by CUDA IPC."""

from importlib.util import find_spec

import pytest
import torch

from tests.gpu.sizes import DEVICE, MODEL, ON_GPU

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("megatron", "ray", "sglang"))), reason="needs megatron-core, Ray and SGLang"
)


def test_a_colocated_job(tmp_path, record_property):
    from harness.jobs import GAP, PLUGINS, TRAIN, run, series, write_rows
    from harness.models import tiny_checkpoint

    model = tiny_checkpoint(tmp_path / "model", dtype=torch.bfloat16 if ON_GPU else torch.float32, **MODEL)
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"Say {row}"} for row in range(12)])
    # At this rate an engine that missed a sync would be off by far more than rounding.
    flags = f"""
        --device {DEVICE} --hf-checkpoint {model} --actor-num-gpus-per-node 1 --colocate --prompt-data prompts.jsonl
        --num-rollout 3 --rollout-batch-size 4 --n-samples-per-prompt 4 --global-batch-size 16 --lr 3e-3
        --rollout-max-response-len {96 if ON_GPU else 8} --rollout-max-context-len 512 --metrics-file metrics.jsonl
        --custom-rm-path {PLUGINS}.odd_share --group-rm --use-dynamic-batch-size --max-tokens-per-gpu 2048
    """
    run(tmp_path, *TRAIN, *flags.split())
    gaps, norms = (series(tmp_path / "metrics.jsonl", name) for name in (GAP, "train/grad_norm"))
    record_property("log-prob gaps", " ".join(f"{gap:.1e}" for gap in gaps))
    assert [norm > 0 for norm in norms] == [True] * 3
    assert max(gaps) < (0.1 if ON_GPU else 1e-3)
