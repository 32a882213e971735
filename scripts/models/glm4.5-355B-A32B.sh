# Fills MODEL_ARGS for GLM-4.5, 4.6 and 4.7.
source "$(dirname "${BASH_SOURCE[0]}")/glm4-common.sh"
MODEL_ARGS+=(
    --num-layers 92
    --hidden-size 5120
    --ffn-hidden-size 12288
    --qk-layernorm
    --num-attention-heads 96
    --num-query-groups 8
    --rotary-base 1000000
    --moe-router-topk 8
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --num-experts 160
    --moe-ffn-hidden-size 1536
    --moe-shared-expert-intermediate-size 1536
    --moe-layer-freq '[0]*3+[1]*89'
    --moe-router-topk-scaling-factor 2.5
)
