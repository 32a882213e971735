# What the GLM models with grouped queries share.
# Shape flags are optional: they are checked against config.json, and so catch a launcher with the wrong checkpoint.
MODEL_ARGS=(
    --disable-bias-linear
    --swiglu
    --normalization RMSNorm
    --position-embedding-type rope
    --untie-embeddings-and-output-weights
    --vocab-size 151552
    --group-query-attention
    --kv-channels 128
    --add-qkv-bias
    --rotary-percent 0.5
    --norm-epsilon 1e-5
)
