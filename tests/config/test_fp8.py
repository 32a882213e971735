"""What a job with FP8 in its engines gets by default, what its plan counts, and what is refused."""

import json

import pytest

from harness.shapes import qwen35_shapes
from slimecp.config import fp8, parse_config
from slimecp.engine.options import server_options
from slimecp.errors import UsageError
from slimecp.planner.engine_cache import EngineCache
from slimecp.planner.engine_weights import engine_weight_bytes

FP8 = "--sglang-quantization fp8"
RELEASED = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def configured(folder, flags, size="27B", declared=None, **shapes):
    model = qwen35_shapes(folder, size, **shapes)
    if declared:
        path = model / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": declared}))
    return parse_config(f"--hf-checkpoint {model} --colocate {flags}".split(), "plan")


@pytest.mark.parametrize(
    ("flags", "declared", "corrected"),
    [
        ("", None, False),
        (FP8, None, True),
        ("", RELEASED, True),
        ("--sglang-kv-cache-dtype fp8_e4m3", None, True),
        (f"{FP8} --quantization-aware", None, True),  # the engines round their activations too
        (f"{FP8} --no-correct-mismatch", None, False),
        (f"{FP8} --use-rollout-logprobs", None, False),
        ("--debug-train-only", RELEASED, False),
    ],
)
def test_any_fp8_in_the_engines_is_corrected_for(tmp_path, flags, declared, corrected):
    config = configured(tmp_path, flags, declared=declared)
    assert config.algorithm.correct_mismatch == corrected
    assert any("The engines sample in FP8" in notice for notice in config.notices) == corrected


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ("--sglang-quantization awq", {}, "awq is not supported, only fp8"),
        (f"{FP8} --gpu-type A100", {}, "need sm_89 or later"),
        ("--gpu-type A100", {"declared": RELEASED}, "an FP8 --hf-checkpoint: FP8 engines need sm_89"),
        (f"{FP8} --rollout-num-gpus-per-engine 8", {"size": "35B-A3B"}, "is 64 on a rank.*use 4"),
        (FP8, {"intermediate_size": 1000}, "multiples of 128, and the MLP's width is 1000"),
        ("", {"declared": RELEASED | {"weight_block_size": None}}, "quantised .* in a way that cannot be trained"),
        ("--quantization-aware", {}, "add --sglang-quantization fp8"),
        (f"{FP8} --quantization-aware --lora-rank 8 --target-modules all-linear", {}, "cannot be used with LoRA"),
        (f"{FP8} --quantization-aware --tensor-model-parallel-size 8", {"size": "35B-A3B"}, "needs whole blocks"),
        (f"{FP8} --fp8-format e4m3", {}, "FP8 training is not implemented"),
    ],
)
def test_what_cannot_work_is_refused_with_the_flags(tmp_path, flags, options, message):
    with pytest.raises(UsageError, match=message):
        configured(tmp_path, flags, **options)


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        ("27B", "--rollout-num-gpus-per-engine 8"),
        ("35B-A3B", "--rollout-num-gpus-per-engine 4 --tensor-model-parallel-size 8"),
        ("35B-A3B", "--rollout-num-gpus-per-engine 8 --sglang-moe-a2a-backend deepep"),
    ],
)
def test_the_widest_engines_that_hold_whole_blocks_are_taken(tmp_path, size, flags):
    assert fp8.has_fp8_weights(configured(tmp_path, f"{FP8} {flags}", size))


def test_this_machines_card_is_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(fp8, "ask_driver", lambda _: (8, 6))
    with pytest.raises(UsageError, match="need sm_89 or later"):
        configured(tmp_path, FP8)
    assert configured(tmp_path, f"{FP8} --gpu-type H100")


def test_float32_is_refused_on_gpus(tmp_path):
    with pytest.raises(UsageError, match="--fp32 cannot be used with FP8"):
        server_options(configured(tmp_path, "--fp32", declared=RELEASED))


def test_the_plan_gives_the_engines_cache_what_fp8_saves(tmp_path):
    flags = "--rollout-num-gpus-per-engine 2 --rollout-max-context-len 32768 --rollout-max-response-len 32768"
    plain, weights, both = (
        configured(tmp_path, f"{flags} {more}") for more in ("", FP8, f"{FP8} --sglang-kv-cache-dtype fp8_e4m3")
    )
    assert engine_weight_bytes(plain) / 1e9 == pytest.approx(53.8, abs=0.1)
    assert engine_weight_bytes(weights) / 1e9 == pytest.approx(29.5, abs=0.1)
    held = [EngineCache.of(each).samples(32768, 80 << 30) for each in (plain, weights, both)]
    assert held[0] < held[1] < held[2]
    assert EngineCache.of(both).token_bytes * 2 == EngineCache.of(plain).token_bytes
