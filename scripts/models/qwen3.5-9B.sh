# Fills MODEL_ARGS for Qwen3.5-9B.
source "$(dirname "${BASH_SOURCE[0]}")/qwen3.5-common.sh"
MODEL_ARGS+=(
    --num-layers 32
    --hidden-size 4096
    --num-attention-heads 16
    --num-query-groups 4
    --ffn-hidden-size 12288
    --untie-embeddings-and-output-weights
)
