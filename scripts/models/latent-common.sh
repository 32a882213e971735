# What the models with latent attention share.
# Shape flags are optional: they are checked against config.json, and so catch a launcher with the wrong checkpoint.
MODEL_ARGS=(
    --disable-bias-linear
    --swiglu
    --normalization RMSNorm
    --position-embedding-type rope
    --untie-embeddings-and-output-weights
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --multi-latent-attention
    --kv-lora-rank 512
    --qk-pos-emb-head-dim 64
    --qk-layernorm
)
