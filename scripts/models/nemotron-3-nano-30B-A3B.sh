# Nemotron 3 Nano 30B-A3B. Shape flags are optional: they are checked against config.json, and so catch a launcher that
# points at the wrong checkpoint.
MODEL_ARGS=(
    --num-layers 52
    --hybrid-layer-pattern "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    --hidden-size 2688
    --vocab-size 131072
    --untie-embeddings-and-output-weights
    --disable-bias-linear
    --normalization RMSNorm
    --norm-epsilon 1e-5
    --mamba-num-heads 64
    --mamba-head-dim 64
    --mamba-num-groups 8
    --mamba-state-dim 128
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 2
    --kv-channels 128
    --position-embedding-type none
    --squared-relu
    --num-experts 128
    --moe-router-topk 6
    --moe-ffn-hidden-size 1856
    --moe-shared-expert-intermediate-size 3712
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-topk-scaling-factor 2.5
)
