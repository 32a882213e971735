# Fills MODEL_ARGS for Qwen3-235B-A22B.
source "$(dirname "${BASH_SOURCE[0]}")/qwen3-moe-common.sh"
MODEL_ARGS+=(
    --num-layers 94
    --hidden-size 4096
    --num-attention-heads 64
    --moe-ffn-hidden-size 1536
)
