#!/usr/bin/env bash
# The job of run-qwen3.5-27B-128k.sh on Qwen3.5-35B-A3B, with the experts split over 8 GPUs.
#
#   RAY_ADDRESS=http://127.0.0.1:8265 bash scripts/run-qwen3.5-35B-A3B-128k.sh --prompt-data FILE [FLAGS]
set -euo pipefail

MOE_ARGS=(
    --expert-model-parallel-size 8
    --expert-tensor-parallel-size 1
)

QWEN_SIZE=35B-A3B exec bash "$(dirname "${BASH_SOURCE[0]}")/run-qwen3.5-27B-128k.sh" "${MOE_ARGS[@]}" "$@"
