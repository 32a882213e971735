# Fills MODEL_ARGS for Moonlight-16B-A3B.
source "$(dirname "${BASH_SOURCE[0]}")/latent-common.sh"
MODEL_ARGS+=(
    --num-layers 27
    --hidden-size 2048
    --ffn-hidden-size 11264
    --num-attention-heads 16
    --qk-head-dim 128
    --v-head-dim 128
    --vocab-size 163840
    --norm-epsilon 1e-5
    --rotary-base 50000
    --num-experts 64
    --moe-router-topk 6
    --moe-ffn-hidden-size 1408
    --moe-shared-expert-intermediate-size 2816
    --moe-layer-freq '[0]+[1]*26'
    --moe-router-topk-scaling-factor 2.446
)
