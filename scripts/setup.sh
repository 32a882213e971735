#!/usr/bin/env bash
# Makes or refreshes .venv with the pinned stack and this package. Needs only bash and some python3.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/lib/uv.sh

STAMP=.venv/.installed
wanted=$(pwd -P; cat pyproject.toml requirements.lock slimecp/__init__.py)
up_to_date() { [[ -x .venv/bin/python && -x .venv/bin/slimecp && -f $STAMP && "$(<$STAMP)" == "$wanted" ]]; }
if up_to_date; then exit 0; fi

if [[ "$(uname -sm)" != "Linux x86_64" ]]; then
    echo "error: the pinned stack is built for Linux on x86-64, and this is $(uname -sm)." >&2
    exit 1
fi
any_python=$(find_python "import fcntl") || { echo "error: no working python3 was found on PATH." >&2; exit 1; }

# One set-up at a time. The lock belongs to the open file, so it lasts until this script ends, however it ends.
mkdir -p .tools
exec 9>.tools/setup.lock
"$any_python" -c "import fcntl; fcntl.flock(9, fcntl.LOCK_EX)"
if up_to_date; then exit 0; fi

uv=$(find_uv)
is_312="import sys, ssl; sys.version_info[:2] == (3, 12) or sys.exit(1)"
if ! .venv/bin/python -c "$is_312" 2>/dev/null; then
    # Without a Python 3.12 here, uv downloads one.
    "$uv" venv --quiet --clear --relocatable --no-project --python "$(find_python "$is_312" || echo 3.12)" .venv >&2
fi

echo "Installing the pinned packages into .venv (the first time, a download of several GB)..." >&2
rm -f $STAMP
options=(--python .venv/bin/python --no-deps --quiet)
# If Python may not cache bytecode as it goes, every process would compile torch and SGLang anew.
"$uv" pip install "${options[@]}" ${PYTHONDONTWRITEBYTECODE:+--compile-bytecode} --requirements requirements.lock >&2
"$uv" pip install "${options[@]}" --no-build-isolation --reinstall-package slimecp --editable . >&2
printf '%s\n' "$wanted" >$STAMP
echo "Ready. To use it: source .venv/bin/activate" >&2
