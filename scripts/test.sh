#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE  # tests start many processes, which would each compile torch anew

bash scripts/setup.sh
export PATH=$PWD/.venv/bin:$PATH
exec python -m pytest "$@"
