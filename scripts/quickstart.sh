#!/usr/bin/env bash
# Sets up, then trains a small hybrid model by RL on this machine. Arguments override the job's flags.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # the job starts several processes, which would each compile torch anew

bash scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH
exec slimecp quickstart "$@"
