#!/usr/bin/env bash
# Supervised fine-tuning of Qwen3.5-9B on conversations of up to 128K tokens, on one node of 8 GPUs with 80 GB:
# TP2 x CP4. 64 rows are held out for the validation loss.
#
#   bash scripts/run-qwen3.5-9B-sft-128k.sh --prompt-data FILE [FLAGS]
#
# Each row holds a whole conversation in `messages`. Later flags override the ones below. Running it again resumes
# from SAVE_DIR.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/lib/submit.sh"
source "$ROOT/scripts/models/qwen3.5-9B.sh"
SAVE_DIR=${SAVE_DIR:-runs/qwen3.5-9B-sft-128k}

CKPT_ARGS=(
    --hf-checkpoint Qwen/Qwen3.5-9B
    --load "$SAVE_DIR"
    --save "$SAVE_DIR"
    --save-interval 100
)

SFT_ARGS=(
    --debug-train-only
    --rollout-function-path slime.rollout.sft_rollout.generate_rollout
    --loss-type sft_loss
    --loss-mask-type qwen3_5
    --calculate-per-token-loss
    --disable-compute-advantages-and-returns
    --input-key messages
    --rollout-shuffle
    --num-epoch 2
    --rollout-batch-size 32
    --global-batch-size 32
    --rollout-max-context-len 131072
    --val-size 64
    --eval-interval 50
)

PERF_ARGS=(
    --actor-num-nodes 1
    --actor-num-gpus-per-node 8
    --tensor-model-parallel-size 2
    --context-parallel-size 4
    --sequence-parallel
    --recompute-granularity auto
    --use-dynamic-batch-size
    --max-tokens-per-gpu 32768
)

OPTIMIZER_ARGS=(
    --lr 1e-5
    --min-lr 1e-6
    --lr-decay-style cosine
    --lr-warmup-fraction 0.05
    --weight-decay 0.1
    --adam-beta2 0.95
)

submit train_async.py "${MODEL_ARGS[@]}" "${CKPT_ARGS[@]}" "${SFT_ARGS[@]}" "${PERF_ARGS[@]}" "${OPTIMIZER_ARGS[@]}" "$@"
