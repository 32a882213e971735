# Fills MODEL_ARGS for Qwen3.5-27B.
source "$(dirname "${BASH_SOURCE[0]}")/qwen3.5-common.sh"
MODEL_ARGS+=(
    --num-layers 64
    --hidden-size 5120
    --num-attention-heads 24
    --num-query-groups 4
    --ffn-hidden-size 17408
    --untie-embeddings-and-output-weights
)
