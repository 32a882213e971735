# Fills MODEL_ARGS for Qwen3-30B-A3B.
source "$(dirname "${BASH_SOURCE[0]}")/qwen3-moe-common.sh"
MODEL_ARGS+=(
    --num-layers 48
    --hidden-size 2048
    --num-attention-heads 32
    --moe-ffn-hidden-size 768
)
