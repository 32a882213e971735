# Fills MODEL_ARGS for MiMo-7B-RL.
# Shape flags are optional: they are checked against config.json, and so catch a launcher with the wrong checkpoint.
MODEL_ARGS=(
    --disable-bias-linear
    --swiglu
    --normalization RMSNorm
    --position-embedding-type rope
    --untie-embeddings-and-output-weights
    --num-layers 36
    --hidden-size 4096
    --ffn-hidden-size 11008
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 8
    --add-qkv-bias
    --vocab-size 151680
    --norm-epsilon 1e-5
    --rotary-base 640000
)
