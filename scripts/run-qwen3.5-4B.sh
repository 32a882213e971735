#!/usr/bin/env bash
# GRPO on maths problems with Qwen3.5-4B at 32K tokens, on one node of 8 GPUs with 80 GB: TP2 x CP2 x DP2.
#
#   bash scripts/run-qwen3.5-4B.sh --prompt-data FILE [--eval-interval 20 --eval-prompt-data NAME FILE] [FLAGS]
#
# Rows hold `prompt`, which should ask for the answer in \boxed{}, and `label`. Later flags override the ones below.
# Running it again resumes from SAVE_DIR.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/lib/submit.sh"
source "$ROOT/scripts/lib/draft.sh"
source "$ROOT/scripts/models/qwen3.5-4B.sh"
SAVE_DIR=${SAVE_DIR:-runs/qwen3.5-4B}

CLUSTER_ARGS=(
    --actor-num-nodes 1
    --actor-num-gpus-per-node 8
    --colocate
    --rollout-num-gpus-per-engine 4
    --sglang-mem-fraction-static 0.7
)

CKPT_ARGS=(
    --hf-checkpoint Qwen/Qwen3.5-4B
    --load "$SAVE_DIR"
    --save "$SAVE_DIR"
    --save-interval 20
)

ROLLOUT_ARGS=(
    --input-key prompt
    --label-key label
    --apply-chat-template
    --rollout-shuffle
    --rm-type math
    --num-rollout 1000
    --rollout-batch-size 32
    --n-samples-per-prompt 8
    --global-batch-size 256
    --rollout-max-prompt-len 2048
    --rollout-max-response-len 30720
)

PERF_ARGS=(
    --tensor-model-parallel-size 2
    --context-parallel-size 2
    --sequence-parallel
    --recompute-granularity auto
    --use-dynamic-batch-size
    --max-tokens-per-gpu 16384
    --balance-data
)

TRAIN_ARGS=(
    --advantage-estimator grpo
    --eps-clip-high 0.28
    --use-kl-loss
    --kl-loss-coef 0.001
    --kl-loss-type low_var_kl
    --lr 1e-6
    --lr-decay-style constant
    --weight-decay 0.1
    --adam-beta2 0.98
)

draft_args "$@"
submit train.py "${CLUSTER_ARGS[@]}" "${MODEL_ARGS[@]}" "${CKPT_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${PERF_ARGS[@]}" \
    "${TRAIN_ARGS[@]}" "${DRAFT_ARGS[@]}" "$@"
