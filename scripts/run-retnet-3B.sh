#!/usr/bin/env bash
# Trains a 3B RetNet from scratch on plain text, at 8K tokens, on one GPU with 80 GB. 256 samples are held out for the
# validation loss. The first command writes the random starting weights, for Qwen3's vocabulary:
#
#   slimecp init --hf-checkpoint scripts/models/retnet-3B --tokenizer Qwen/Qwen3-0.6B-Base --out runs/retnet-3B-init
#   bash scripts/run-retnet-3B.sh --prompt-data FILE [FLAGS]
#
# Each row holds a document in `text`. Later flags override the ones below. Running it again resumes from SAVE_DIR.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/lib/submit.sh"
SAVE_DIR=${SAVE_DIR:-runs/retnet-3B}

CKPT_ARGS=(
    --hf-checkpoint runs/retnet-3B-init
    --load "$SAVE_DIR"
    --save "$SAVE_DIR"
    --save-interval 500
    --keep-last-checkpoints 2
    --save-hf "$SAVE_DIR/hf"
)

TEXT_ARGS=(
    --debug-train-only
    --loss-type sft_loss
    --calculate-per-token-loss
    --disable-compute-advantages-and-returns
    --input-key text
    --rollout-shuffle
    --num-epoch 1
    --rollout-batch-size 256
    --global-batch-size 256
    --rollout-max-context-len 8192
    --val-size 256
    --eval-interval 100
)

PERF_ARGS=(
    --actor-num-nodes 1
    --actor-num-gpus-per-node 1
    --recompute-granularity full
    --use-dynamic-batch-size
    --max-tokens-per-gpu 16384
)

OPTIMIZER_ARGS=(
    --lr 3e-4
    --min-lr 3e-5
    --lr-decay-style cosine
    --lr-warmup-fraction 0.02
    --weight-decay 0.05
    --adam-beta2 0.98
)

submit train_async.py "${CKPT_ARGS[@]}" "${TEXT_ARGS[@]}" "${PERF_ARGS[@]}" "${OPTIMIZER_ARGS[@]}" "$@"
