# Fills MODEL_ARGS for GLM-4.5-Air.
source "$(dirname "${BASH_SOURCE[0]}")/glm4-common.sh"
MODEL_ARGS+=(
    --num-layers 46
    --hidden-size 4096
    --ffn-hidden-size 10944
    --num-attention-heads 96
    --num-query-groups 8
    --rotary-base 1000000
    --moe-router-topk 8
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --num-experts 128
    --moe-ffn-hidden-size 1408
    --moe-shared-expert-intermediate-size 1408
    --moe-layer-freq '[0]+[1]*45'
)
