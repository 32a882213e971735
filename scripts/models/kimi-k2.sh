# Fills MODEL_ARGS for Kimi-K2-Instruct.
source "$(dirname "${BASH_SOURCE[0]}")/latent-common.sh"
MODEL_ARGS+=(
    --num-layers 61
    --hidden-size 7168
    --ffn-hidden-size 18432
    --q-lora-rank 1536
    --qk-head-dim 128
    --v-head-dim 128
    --mscale 1.0
    --mscale-all-dim 1.0
    --moe-router-topk 8
    --moe-ffn-hidden-size 2048
    --moe-shared-expert-intermediate-size 2048
    --num-attention-heads 64
    --vocab-size 163840
    --norm-epsilon 1e-6
    --rotary-base 50000
    --rotary-scaling-factor 32
    --num-experts 384
    --moe-layer-freq '[0]+[1]*60'
    --moe-router-topk-scaling-factor 2.827
)
