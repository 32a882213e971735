"""The trainer's features, as the flags of a job. `test_trainer.py` rehearses each; see docs/rehearsal.md."""

import json
from dataclasses import dataclass
from functools import partial

from harness import retnet
from harness.kimi import kimi_shapes
from harness.nemotron import nano_shapes
from harness.released import released_shapes
from harness.shapes import qwen35_shapes
from slimecp.config.tower import VISION_SPEC

# The reference job's layout and context, with a short rollout. A feature's flags come later, and so override these.
JOB = """--actor-num-nodes 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --context-parallel-size 8
--sequence-parallel --recompute-granularity auto --rollout-num-gpus-per-engine 4 --num-rollout 2
--rollout-batch-size 3 --n-samples-per-prompt 2 --global-batch-size 6 --rollout-max-context-len 131072
--rollout-max-response-len 131072 --calculate-per-token-loss --rm-type math --update-weight-buffer-size 536870912"""
FIRST_STAGE, LAST_STAGE = 0, 32

# Real widths, so that memory is what the plan is for. `narrow` is for rows that write real bytes to the disk.
_FEW = {"num_hidden_layers": 4}
_BF16 = {"quantization_config": None}
_NARROW = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 2048}
_FEW_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "vocab_size": 2003}
_LLAMA = _FEW | _NARROW | {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 131072}


def _other_family(folder, model_type, fields):
    (model := folder / model_type).mkdir(parents=True)
    (model / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
    return model


def _with_a_tower(folder):
    model = qwen35_shapes(folder, "27B", {"depth": 4}, **_FEW)
    (model / "preprocessor_config.json").write_text("{}")
    return model


MODELS = {
    "with a tower": _with_a_tower,
    "dense": partial(qwen35_shapes, size="27B", **_FEW),
    "tied": partial(qwen35_shapes, size="4B", **_FEW),
    "experts": partial(qwen35_shapes, size="35B-A3B", **_FEW),
    "narrow": partial(qwen35_shapes, size="4B", **_FEW, **_NARROW, tie_word_embeddings=False),
    "few heads": partial(qwen35_shapes, size="4B", **_FEW, **_NARROW | _FEW_HEADS),
    "latent": partial(
        released_shapes, name="deepseek-v3", **_FEW | _BF16, first_k_dense_replace=2, n_routed_experts=32
    ),
    "nemotron": partial(nano_shapes, hybrid_override_pattern="ME*-" * 2),
    "llama": partial(_other_family, model_type="llama", fields=_LLAMA),
    "kimi": partial(kimi_shapes, **_FEW, num_experts=32),
    "retnet": partial(_other_family, model_type="retnet", fields=retnet.SHAPE | {"vocab_size": 256}),
}


@dataclass(frozen=True)
class Feature:
    flags: str = ""  # {model} is the model's folder, and {scratch} an empty one
    model: str = "dense"
    rank: int = LAST_STAGE
    metric: str = "train/pg_loss"  # one that shows that the feature was at work
    file: str | None = None  # or a pattern for a file that it writes under {scratch}
    placement: str = "--colocate"
    card: str = "sm_90"


_EP = "--expert-model-parallel-size 8"
_SFT = """--loss-type sft_loss --disable-compute-advantages-and-returns --debug-train-only --n-samples-per-prompt 1
--rollout-batch-size 6 --rollout-function-path slime.rollout.sft_rollout.generate_rollout"""
_SAVES = "--save {scratch}/run --save-interval 2 --save-hf {scratch}/hf"
_LORA = "--lora-rank 32 --target-modules all-linear"
_FP8 = "--sglang-quantization fp8"
MTP = "--mtp-num-layers 1 --enable-mtp-training"
_NORM = "train/grad_norm"  # the first stage has no loss

FEATURES = {
    "first stage": Feature(rank=FIRST_STAGE, metric=_NORM),
    "last stage": Feature(),
    "middle stage": Feature("--pipeline-model-parallel-size 4 --context-parallel-size 4", rank=16, metric=_NORM),
    "one node": Feature(
        "--actor-num-nodes 1 --pipeline-model-parallel-size 1 --context-parallel-size 2 --recompute-granularity full",
        rank=0,
    ),
    "tied embeddings": Feature(model="tied"),
    "engines on other GPUs": Feature(rank=FIRST_STAGE, metric=_NORM, placement="--rollout-num-gpus 64"),
    "sync through the disk": Feature(
        "--update-weight-transport disk --update-weight-disk-dir {scratch}",
        *("narrow", FIRST_STAGE, _NORM, "weight_v*/*.safetensors"),
    ),
    "experts": Feature(_EP, "experts"),
    "latent attention, FP8 engines": Feature(
        f"{_EP} {_FP8} --quantization-aware --share-prefixes on --rollout-max-prompt-len 98304",
        "latent",
        metric="sync/float8_e4m3fn",
    ),
    "routing replay": Feature(
        f"{_EP} --use-routing-replay --global-batch-size 3", "experts", metric="train/routing_mismatch"
    ),
    "the engine's routing": Feature(f"{_EP} --use-rollout-routing-replay", "experts", metric="train/routing_mismatch"),
    "LoRA": Feature(f"{_LORA} --use-kl-loss --kl-loss-coef 0.01", metric="train/kl_loss"),
    "LoRA with experts": Feature(f"{_EP} {_LORA}", "experts"),
    "MTP": Feature(MTP, metric="train/mtp_loss"),
    "MTP, first stage": Feature(MTP, rank=FIRST_STAGE, metric="train/mtp_grad_norm"),
    "MTP with experts, LoRA and FP8 engines": Feature(
        f"{MTP} {_EP} {_LORA} {_FP8}", "experts", metric="train/mtp_loss", card="sm_100"
    ),
    "PPO": Feature("--advantage-estimator ppo --kl-coef 0.01", metric="train/critic-value_loss"),
    "reference": Feature("--use-kl-loss --kl-loss-coef 0.01 --ref-update-interval 1", metric="train/kl_loss"),
    "distillation": Feature(
        "--use-opd --opd-type megatron --opd-teacher-load {model}", metric="rollout/opd_reverse_kl"
    ),
    "CPU optimizer": Feature("--optimizer-cpu-offload"),
    "bf16 moments": Feature("--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"),
    "shared prefixes": Feature("--share-prefixes on --rollout-max-prompt-len 98304"),
    "normalized advantages": Feature(
        "--normalize-advantages --context-parallel-size 4 --advantage-estimator gspo --use-tis --entropy-coef 0.01",
        metric="train/tis",
    ),
    "FP8 engines, trained for": Feature(
        f"{_FP8} --quantization-aware --use-kl-loss --kl-loss-coef 0.01", metric="sync/float8_e4m3fn"
    ),
    "FP8 engines on other GPUs, with LoRA": Feature(
        f"{_FP8} {_LORA}", rank=FIRST_STAGE, metric="sync/float8_e4m3fn", placement="--rollout-num-gpus 64"
    ),
    "FP8 experts with packed scales, trained for": Feature(
        f"{_EP} {_FP8} --quantization-aware --sglang-moe-runner-backend deep_gemm",
        "experts",
        metric="sync/int32",
        card="sm_100",
    ),
    "images": Feature(
        f"--spec {' '.join(VISION_SPEC)} --context-parallel-size 4", "with a tower", FIRST_STAGE, "perf/tower_backwards"
    ),
    "Mamba-2": Feature(f"{_EP} --share-prefixes on --rollout-max-prompt-len 98304", "nemotron"),
    "float32": Feature("--fp32", "tied"),
    "KDA": Feature(f"{_EP} {_FP8} --share-prefixes on --rollout-max-prompt-len 98304", "kimi"),
    "deterministic mode": Feature("--deterministic-mode"),
    "SFT with validation": Feature(f"{_SFT} --val-size 4 --eval-interval 1", metric="eval/val_loss", placement=""),
    "checkpoint and export": Feature(_SAVES, "narrow", FIRST_STAGE, _NORM, "run/iter_*/*.distcp"),
    "checkpoint in the background, LoRA's export": Feature(
        f"{_SAVES} {_LORA} --async-save",
        *("narrow", FIRST_STAGE, _NORM, "hf/adapter/*.safetensors"),
    ),
}

# These use binaries that no row above does.
_SHORT = "--rollout-max-context-len 16384 --rollout-max-response-len 16384"
_NO_CP = f"{_SHORT} --context-parallel-size 1 --actor-num-nodes 1"
OTHER_KERNELS = {
    "float32, and shared prefixes without CP": Feature(
        f"{_NO_CP} --fp32 --share-prefixes on --rollout-max-prompt-len 8192", "few heads", rank=4
    ),
    "plain attention": Feature(_SHORT, "llama"),
    "retention": Feature(
        f"{_SHORT} {_SFT} --tensor-model-parallel-size 2 --actor-num-nodes 4", "retnet", 16, placement=""
    ),
}
