# Fills MODEL_ARGS for Qwen3.5-0.8B.
source "$(dirname "${BASH_SOURCE[0]}")/qwen3.5-common.sh"
MODEL_ARGS+=(
    --num-layers 24
    --hidden-size 1024
    --num-attention-heads 8
    --num-query-groups 2
    --ffn-hidden-size 3584
)
