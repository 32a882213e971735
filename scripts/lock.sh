#!/usr/bin/env bash
# Rewrites requirements.lock from pyproject.toml. Pins that still fit are kept; arguments go to `uv pip compile`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/lib/uv.sh

"$(find_uv)" pip compile pyproject.toml --extra dev --output-file requirements.lock --quiet \
    --python-version 3.12 --prerelease allow --no-annotate --custom-compile-command "bash scripts/lock.sh" "$@"
