# Finds Python and uv for the scripts that install things. Sourced from the repository root.

UV_VERSION=0.13.15

# uv does not read pip's settings, and a mirror is usually configured for pip alone.
if [[ -n "${PIP_INDEX_URL:-}" && -z "${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-}" ]]; then
    export UV_DEFAULT_INDEX=$PIP_INDEX_URL
fi

# Prints the real path of the first Python for which the code in $1 succeeds.
# Each one is tried, because pyenv puts shims on PATH for versions that are not active.
find_python() {
    local candidate
    while read -r candidate; do
        if "$candidate" -c "$1; import sys; print(sys.executable)" 2>/dev/null </dev/null; then return 0; fi
    done < <(
        type -aP python3.12 python3
        printf '%s\n' "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[0-9]*/bin/python3
    )
    return 1
}

# Prints the path of uv, which it first installs into .tools/ if need be.
find_uv() {
    local target=$PWD/.tools/uv-$UV_VERSION python
    if "$target/bin/uv" --version >/dev/null 2>&1; then
        echo "$target/bin/uv"
        return
    fi
    local install=(install --quiet --disable-pip-version-check --upgrade --target "$target" "uv==$UV_VERSION")
    export PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=0 PIP_USER=0
    if python=$(find_python "import pip"); then
        "$python" -m pip "${install[@]}" >&2 || true
    elif python=$(find_python "import ensurepip"); then
        "$python" -m venv --clear .tools/pip >&2 && .tools/pip/bin/python -m pip "${install[@]}" >&2 || true
    fi
    if [[ -x "$target/bin/uv" ]]; then
        echo "$target/bin/uv"
    elif ! type -P uv; then
        echo "error: could not get uv. Put uv on PATH, or give python3 its pip (Debian: python3-pip), and retry." >&2
        return 1
    fi
}
