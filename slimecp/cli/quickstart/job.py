"""The quickstart's files and flags."""

from functools import partial
from pathlib import Path

from slimecp.cli.quickstart.task import split_prompts, write_prompts

SHAPES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,  # three GDN layers, then full attention
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
# FP8 engines need each width to be a multiple of 128.
_FOR_FP8 = {"hidden_size": 128, "num_key_value_heads": 2, "head_dim": 64}
_FOR_FP8 |= {f"linear_num_{kind}_heads": 4 for kind in ("key", "value")}
_FOR_FP8 |= {f"linear_{kind}_head_dim": 32 for kind in ("key", "value")}

_FLAGS = """
    --device cpu --actor-num-gpus-per-node 2 --context-parallel-size 2 --rollout-num-gpus 1
    --input-key prompt --label-key label --rollout-shuffle --rm-type f1 --rollout-skip-special-tokens
    --num-rollout 40 --rollout-batch-size 32 --n-samples-per-prompt 8 --num-steps-per-rollout 2
    --rollout-max-response-len 2 --over-sampling-batch-size 40
    --dynamic-sampling-filter-path
        slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std_with_fallback
    --eval-interval 10
    --advantage-estimator grpo --eps-clip 0.2 --eps-clip-high 0.28 --entropy-coef 0.05
    --lr 2e-3 --lr-decay-style linear --min-lr 5e-4 --adam-beta2 0.98 --weight-decay 0
    --use-dynamic-batch-size --max-tokens-per-gpu 1023 --recompute-granularity auto
"""
_LORA_FLAGS = "--lr 6e-3 --min-lr 1.5e-3"  # at the usual rate, adapters get only halfway in 40 rollouts


def job_flags(folder: Path, lora: bool = False) -> list[str]:
    return [
        *_FLAGS.split(),
        *(_LORA_FLAGS.split() if lora else ()),
        *("--hf-checkpoint", str(folder / "model"), "--prompt-data", str(folder / "train.jsonl")),
        *("--eval-prompt-data", "held_out", str(folder / "held_out.jsonl")),
        *("--save", str(folder), "--save-hf", str(folder / "trained")),
    ]


def write_inputs(folder: Path, fp8: bool = False) -> None:
    from slimecp.cli.quickstart.model import add_mtp_head, byte_tokenizer, write_checkpoint
    from slimecp.cli.quickstart.warm_start import warm_start

    training, held_out = split_prompts()
    folder.mkdir(parents=True, exist_ok=True)
    write_prompts(folder / "train.jsonl", training)
    write_prompts(folder / "held_out.jsonl", held_out)
    prepare = partial(warm_start, tokenizer=byte_tokenizer(), prompts=training)
    write_checkpoint(folder / "model", "qwen3_5", SHAPES | _FOR_FP8 if fp8 else SHAPES, prepare=prepare)
    add_mtp_head(folder / "model")
