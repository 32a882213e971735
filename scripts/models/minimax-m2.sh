# Fills MODEL_ARGS for MiniMax-M2 and M2.5.
# Shape flags are optional: they are checked against config.json, and so catch a launcher with the wrong checkpoint.
MODEL_ARGS=(
    --disable-bias-linear
    --swiglu
    --normalization RMSNorm
    --position-embedding-type rope
    --untie-embeddings-and-output-weights
    --num-layers 62
    --hidden-size 3072
    --num-attention-heads 48
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --qk-layernorm
    --vocab-size 200064
    --norm-epsilon 1e-6
    --rotary-percent 0.5
    --rotary-base 5000000
    --num-experts 256
    --moe-router-topk 8
    --moe-ffn-hidden-size 1536
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
)
