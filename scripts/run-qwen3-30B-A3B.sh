#!/usr/bin/env bash
# GRPO on maths problems with Qwen3-30B-A3B at 16K tokens, on one node of 8 GPUs with 80 GB: TP4 x DP2, with the experts
# over all eight and their routers frozen. The optimizer's state is on the host.
#
#   bash scripts/run-qwen3-30B-A3B.sh --prompt-data FILE [--eval-interval 20 --eval-prompt-data NAME FILE] [FLAGS]
#
# Rows hold `prompt`, which should ask for the answer in \boxed{}, and `label`. Later flags override the ones below.
# Running it again resumes from SAVE_DIR.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/lib/submit.sh"
source "$ROOT/scripts/models/qwen3-30B-A3B.sh"
SAVE_DIR=${SAVE_DIR:-runs/qwen3-30B-A3B}

JOB_ARGS=(
    --actor-num-gpus-per-node 8 --colocate --rollout-num-gpus-per-engine 4 --sglang-mem-fraction-static 0.7
    --hf-checkpoint Qwen/Qwen3-30B-A3B --load "$SAVE_DIR" --save "$SAVE_DIR" --save-interval 20
    --input-key prompt --label-key label --apply-chat-template --rollout-shuffle --rm-type math
    --num-rollout 1000 --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256
    --rollout-max-prompt-len 2048 --rollout-max-response-len 14336
    --tensor-model-parallel-size 4 --sequence-parallel --expert-model-parallel-size 8
    --recompute-granularity full --use-dynamic-batch-size --max-tokens-per-gpu 16384 --balance-data
    --advantage-estimator grpo --eps-clip-high 0.28 --freeze-params-name-list mlp.router
    --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta2 0.98 --optimizer-cpu-offload
)

submit train.py "${MODEL_ARGS[@]}" "${JOB_ARGS[@]}" "$@"
