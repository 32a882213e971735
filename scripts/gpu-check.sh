#!/usr/bin/env bash
# On one GPU: checks and times the kernels, checks the trainer, runs a short colocated job, and times one rank of the
# reference job. Writes results.md, results.json and one-rank.json to FOLDER (default runs/gpu-check).
# Needs torch, Triton, transformers and pytest. What needs FLA, FlashQLA, megatron-core or SGLang is skipped without it.
# It installs nothing: the Python is $PYTHON, else the project's .venv, else python3. Without a GPU it uses toy sizes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
folder=$(realpath -m "${1:-$root/runs/gpu-check}")
cd "$root"

python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 SLIMECP_GPU_CHECK=1
mkdir -p "$folder"
rm -f "$folder"/{checks.xml,results.json,results.md,one-rank.json}

status=0
"$python" -m pytest tests/gpu -q --tb=short --junitxml "$folder/checks.xml" -o junit_family=xunit1 || status=$?
[[ -f $folder/checks.xml ]] || exit "$status"
# The peers tune themselves for minutes, so they get what is left of eight.
"$python" -m benchmarks.gpu_check "$folder" --peer-seconds $((SECONDS < 420 ? 480 - SECONDS : 60)) || status=$?
if "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("megatron"))'; then
  export PYTORCH_ALLOC_CONF=${PYTORCH_ALLOC_CONF:-expandable_segments:True}  # as in a job
  { echo; "$python" -m benchmarks.one_rank --json "$folder/one-rank.json"; } | tee -a "$folder/results.md" || status=$?
fi
echo "Results are in $folder"
exit "$status"
