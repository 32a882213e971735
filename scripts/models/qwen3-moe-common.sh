# What both sizes of Qwen3-MoE share. Shape flags are optional: they are checked against config.json, and so catch a
# launcher that points at the wrong checkpoint. The 2507 releases have other rotary bases: set MODEL_ARGS_ROTARY_BASE.
MODEL_ARGS=(
    --vocab-size 151936
    --group-query-attention
    --num-query-groups 4
    --kv-channels 128
    --qk-layernorm
    --disable-bias-linear
    --swiglu
    --normalization RMSNorm
    --norm-epsilon 1e-6
    --position-embedding-type rope
    --rotary-percent 1.0
    --rotary-base "${MODEL_ARGS_ROTARY_BASE:-1000000}"
    --untie-embeddings-and-output-weights
    --num-experts 128
    --moe-router-topk 8
    --moe-router-score-function softmax
)
