#!/usr/bin/env bash
# GRPO with a multi-turn tool on Qwen3.5-27B at 128K tokens, on 8 nodes of 8 GPUs with 80 GB: TP4 x PP2 x CP8.
#
#   RAY_ADDRESS=http://127.0.0.1:8265 bash scripts/run-qwen3.5-27B-128k.sh --prompt-data FILE [FLAGS]
#
# Later flags override the ones below. Running it again resumes from SAVE_DIR. See docs/cluster.md.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/lib/submit.sh"
source "$ROOT/scripts/lib/draft.sh"
SIZE=${QWEN_SIZE:-27B}
source "$ROOT/scripts/models/qwen3.5-$SIZE.sh"
SAVE_DIR=${SAVE_DIR:-runs/qwen3.5-$SIZE-128k}

CLUSTER_ARGS=(
    --actor-num-nodes 8
    --actor-num-gpus-per-node 8
    --colocate
)

CKPT_ARGS=(
    --hf-checkpoint "Qwen/Qwen3.5-$SIZE"
    --load "$SAVE_DIR"
    --save "$SAVE_DIR"
    --save-interval 10
)

ROLLOUT_ARGS=(
    --input-key prompt
    --label-key label
    --apply-chat-template
    --rollout-shuffle
    --num-rollout 1000
    --rollout-batch-size 128
    --n-samples-per-prompt 8
    --global-batch-size 1024
    --rollout-max-response-len 128000
    --rollout-max-context-len 131072
    --rollout-temperature 1.0
    --over-sampling-batch-size 160
    --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
    --balance-data
)

PLUGIN_ARGS=(
    --custom-generate-function-path rollout.tool_use.generate
    --custom-rm-path rollout.group_reward.reward
    --group-rm
    --custom-config-path "$ROOT/rollout/tool_use.yaml"
)

PERF_ARGS=(
    --tensor-model-parallel-size 4
    --pipeline-model-parallel-size 2
    --context-parallel-size 8
    --sequence-parallel
    --recompute-granularity auto
)

GRPO_ARGS=(
    --advantage-estimator grpo
    --eps-clip 0.2
    --eps-clip-high 0.28
    --calculate-per-token-loss
)

OPTIMIZER_ARGS=(
    --optimizer adam
    --lr 1e-6
    --lr-decay-style constant
    --weight-decay 0.1
    --adam-beta1 0.9
    --adam-beta2 0.98
)

SGLANG_ARGS=(
    --rollout-num-gpus-per-engine 4
    --sglang-mem-fraction-static 0.8
)

draft_args "$@"
submit train.py "${CLUSTER_ARGS[@]}" "${MODEL_ARGS[@]}" "${CKPT_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${PLUGIN_ARGS[@]}" \
    "${PERF_ARGS[@]}" "${GRPO_ARGS[@]}" "${OPTIMIZER_ARGS[@]}" "${SGLANG_ARGS[@]}" "${DRAFT_ARGS[@]}" "$@"
