#!/usr/bin/env bash
# GRPO on questions about long documents: Qwen3.5-27B, prompts of up to 120K tokens, 8 answers of up to 2K to each.
# A group is one micro-batch that holds its prompt once. On 8 nodes of 8 GPUs with 80 GB: TP4 x PP2 x CP8.
#
#   RAY_ADDRESS=http://127.0.0.1:8265 bash scripts/run-qwen3.5-27B-document-qa.sh --prompt-data FILE [FLAGS]
#
# A row's `prompt` is the document and then the question, in that order so that questions about one document share it
# too. Its `label` is the answer. Later flags override the ones below. See docs/planning.md.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/lib/submit.sh"
source "$ROOT/scripts/lib/draft.sh"
source "$ROOT/scripts/models/qwen3.5-27B.sh"
SAVE_DIR=${SAVE_DIR:-runs/qwen3.5-27B-document-qa}
DOCUMENT=122880 ANSWER=2048 ANSWERS=8 CP=8

JOB_ARGS=(
    --actor-num-nodes 8
    --actor-num-gpus-per-node 8
    --colocate
    --rollout-num-gpus-per-engine 4
    --sglang-mem-fraction-static 0.7
    --hf-checkpoint Qwen/Qwen3.5-27B
    --load "$SAVE_DIR"
    --save "$SAVE_DIR"
    --save-interval 10
)

ROLLOUT_ARGS=(
    --input-key prompt
    --label-key label
    --apply-chat-template
    --apply-chat-template-kwargs '{"enable_thinking": false}'
    --rollout-shuffle
    --rm-type f1
    --num-rollout 500
    --rollout-batch-size 64
    --n-samples-per-prompt "$ANSWERS"
    --global-batch-size $((64 * ANSWERS))
    --rollout-max-prompt-len "$DOCUMENT"
    --rollout-max-response-len "$ANSWER"
)

PERF_ARGS=(
    --tensor-model-parallel-size 4
    --pipeline-model-parallel-size 2
    --context-parallel-size "$CP"
    --sequence-parallel
    --recompute-granularity auto
    --use-dynamic-batch-size
    --max-tokens-per-gpu $(((DOCUMENT + ANSWERS * ANSWER) / CP))
)

TRAINING_ARGS=(
    --advantage-estimator grpo
    --eps-clip-high 0.28
    --lr 1e-6
    --lr-decay-style constant
    --weight-decay 0.1
    --adam-beta2 0.98
)

draft_args "$@"
submit train.py "${JOB_ARGS[@]}" "${MODEL_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${PERF_ARGS[@]}" "${TRAINING_ARGS[@]}" \
    "${DRAFT_ARGS[@]}" "$@"
