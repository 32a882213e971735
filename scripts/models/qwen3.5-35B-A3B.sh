# Fills MODEL_ARGS for Qwen3.5-35B-A3B.
source "$(dirname "${BASH_SOURCE[0]}")/qwen3.5-common.sh"
MODEL_ARGS+=(
    --num-layers 40
    --hidden-size 2048
    --num-attention-heads 16
    --num-query-groups 2
    --untie-embeddings-and-output-weights
    --num-experts 256
    --moe-router-topk 8
    --moe-ffn-hidden-size 512
    --moe-shared-expert-intermediate-size 512
    --moe-shared-expert-gate
    --moe-router-score-function softmax
)
