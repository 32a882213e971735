# What all sizes of Qwen3.5 share. Shape flags are optional: they are checked against config.json, and so catch a
# launcher that points at the wrong checkpoint.
MODEL_ARGS=(
    --vocab-size 248320
    --group-query-attention
    --kv-channels 256
    --qk-layernorm
    --attention-output-gate
    --disable-bias-linear
    --swiglu
    --normalization RMSNorm
    --norm-epsilon 1e-6
    --apply-layernorm-1p
    --position-embedding-type rope
    --rotary-percent 0.25
    --rotary-base 10000000
)
