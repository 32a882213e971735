#!/usr/bin/env bash
# Checks and times the kernels on one GPU, and writes results.json and results.md to FOLDER (default runs/gpu-check).
# Needs torch, Triton, transformers and pytest; uses FLA, FlashQLA and megatron-core when they are installed.
# It installs nothing: the Python is $PYTHON, else the project's .venv, else python3. Without a GPU it uses toy sizes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
folder=$(realpath -m "${1:-$root/runs/gpu-check}")
cd "$root"

python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 SLIMECP_GPU_CHECK=1
mkdir -p "$folder"
rm -f "$folder"/{checks.xml,results.json,results.md}

status=0
"$python" -m pytest tests/gpu -q --tb=short --junitxml "$folder/checks.xml" -o junit_family=xunit1 || status=$?
[[ -f $folder/checks.xml ]] || exit "$status"
# The peers tune themselves for minutes, so they get what is left of eight.
"$python" -m benchmarks.gpu_check "$folder" --peer-seconds $((SECONDS < 420 ? 480 - SECONDS : 60)) || status=$?
echo "Results are in $folder"
exit "$status"
