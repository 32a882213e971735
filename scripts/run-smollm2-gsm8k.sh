#!/usr/bin/env bash
# Three rollouts of GRPO on GSM8K with a pretrained 135M model at CP2, on the CPU.
#
#   bash scripts/run-smollm2-gsm8k.sh PATH [FLAGS]
#
# PATH is GSM8K as JSON lines, with `question` and `answer`. Later flags override the ones below.
# Metrics are appended to runs/smollm2-gsm8k/metrics.jsonl.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/lib/submit.sh"
if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: bash $0 PATH [FLAGS], where PATH is GSM8K as JSON lines" >&2
    exit 2
fi

CLUSTER_ARGS=(
    --device cpu
    --actor-num-nodes 1
    --actor-num-gpus-per-node 2
    --context-parallel-size 2
    --rollout-num-gpus 1
)

ROLLOUT_ARGS=(
    --hf-checkpoint HuggingFaceTB/SmolLM2-135M-Instruct
    --prompt-data "$1"
    --input-key question
    --label-key answer
    --apply-chat-template
    --rollout-shuffle
    --num-rollout 3
    --rollout-batch-size 2
    --n-samples-per-prompt 4
    --num-steps-per-rollout 1
    --rollout-max-prompt-len 128
    --rollout-max-response-len 96
    --rollout-temperature 0.8
)

REWARD_ARGS=(
    --custom-rm-path rollout.gsm8k.reward
    --custom-config-path "$ROOT/rollout/gsm8k.yaml"
    --reward-key score
    --eval-reward-key correct
)

TRAIN_ARGS=(
    --advantage-estimator grpo
    --use-dynamic-batch-size
    --max-tokens-per-gpu 512
    --recompute-granularity auto
    --lr 2e-6
    --lr-decay-style constant
    --metrics-file runs/smollm2-gsm8k/metrics.jsonl
)

submit train.py "${CLUSTER_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${REWARD_ARGS[@]}" "${TRAIN_ARGS[@]}" "${@:2}"
