# Kimi Linear 48B-A3B. Shape flags are optional: they are checked against config.json, and so catch a launcher that
# points at the wrong checkpoint. As for GDN, KDA's sizes have no flags.
MODEL_ARGS=(
    --num-layers 27
    --hidden-size 2304
    --ffn-hidden-size 9216
    --vocab-size 163840
    --untie-embeddings-and-output-weights
    --disable-bias-linear
    --normalization RMSNorm
    --norm-epsilon 1e-5
    --swiglu
    --multi-latent-attention
    --num-attention-heads 32
    --kv-lora-rank 512
    --qk-head-dim 128
    --qk-pos-emb-head-dim 64
    --v-head-dim 128
    --qk-layernorm
    --position-embedding-type none
    --num-experts 256
    --moe-layer-freq "[0]+[1]*26"
    --moe-router-topk 8
    --moe-ffn-hidden-size 1024
    --moe-shared-expert-intermediate-size 1024
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-topk-scaling-factor 2.446
)
