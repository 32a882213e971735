# Fills MODEL_ARGS for GLM-4-9B-0414 and GLM-Z1-9B-0414.
source "$(dirname "${BASH_SOURCE[0]}")/glm4-common.sh"
MODEL_ARGS+=(
    --num-layers 40
    --hidden-size 4096
    --ffn-hidden-size 13696
    --num-attention-heads 32
    --num-query-groups 2
    --rotary-base 10000
    --rotary-interleaved
    --post-self-attn-layernorm
    --post-mlp-layernorm
)
