#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # tests start many processes, which would each compile torch anew

bash scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH
export CUDA_VISIBLE_DEVICES=  # the suite forks its ranks, which CUDA forbids; scripts/gpu-check.sh tests a GPU
# A file's tests stay in one worker, where they share their engine or their ranks. Reordering would leave the whole jobs for last.
exec python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
