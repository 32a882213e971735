# Fills MODEL_ARGS for DeepSeek-V3 and R1.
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
    --num-attention-heads 128
    --vocab-size 129280
    --norm-epsilon 1e-6
    --rotary-base 10000
    --rotary-scaling-factor 40
    --num-experts 256
    --moe-layer-freq '[0]*3+[1]*58'
    --moe-router-num-groups 8
    --moe-router-group-topk 4
    --moe-router-topk-scaling-factor 2.5
)
