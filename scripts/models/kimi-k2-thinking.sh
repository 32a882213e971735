# Fills MODEL_ARGS for Kimi-K2-Thinking in bf16 or FP8. Of a flag that is given twice, the last value counts.
source "$(dirname "${BASH_SOURCE[0]}")/kimi-k2.sh"
MODEL_ARGS+=(
    --norm-epsilon 1e-5
    --rotary-scaling-factor 64
)
