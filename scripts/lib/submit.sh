# Sourced by the launchers. `submit train.py FLAGS...` runs the job through `ray job submit`:
#   - on the cluster at RAY_ADDRESS, whose nodes must see this checkout and this folder at the same paths,
#   - else on a private Ray on this machine, which listens on loopback only and ends with the job.
# With DRY_RUN=1 it prints the entry point and the flags, one per line, and starts nothing.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

submit() {
    if [[ -n "${DRY_RUN:-}" ]]; then
        printf '%s\n' "$@"
        return
    fi
    if [[ -d $ROOT/.venv ]] || ! type -P slimecp >/dev/null; then  # else it is installed, as in the Docker image
        unset PYTHONDONTWRITEBYTECODE
        bash "$ROOT/scripts/setup.sh"
        export PATH=$ROOT/.venv/bin:$PATH
    fi
    local python entry=$ROOT/$1
    python=$(type -P python3)
    shift
    if [[ " $* " == *" --help "* ]]; then exec "$python" "$entry" --help; fi
    if [[ -n "${SLIMECP_DIRECT:-}" ]]; then  # scripts/slurm.sh has seen to Ray, and its signals must reach the job
        PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$ROOT exec "$python" -u "$entry" "$@"
    fi
    "$python" -m slimecp.cli.check_flags "$@"

    # The job keeps this working directory, so relative paths and plugins mean what they mean here.
    local job=(env -C "$PWD" "PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$ROOT" "$python" -u "$entry" "$@")
    if [[ -z "${RAY_ADDRESS:-}" ]]; then
        exec "$python" -m slimecp.cluster.head -- ray job submit -- "${job[@]}"
    fi
    if [[ "${RAY_AUTH_MODE:-}" != disabled && -z "${RAY_AUTH_TOKEN:-}" ]] &&
        [[ ! -s "${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}" ]]; then
        echo "error: the cluster at $RAY_ADDRESS needs its token. Copy ~/.ray/auth_token from its head node, or set" \
            "RAY_AUTH_TOKEN. If it runs without authentication, set RAY_AUTH_MODE=disabled." >&2
        exit 2
    fi
    exec "$python" -m slimecp.cli.submit "${job[@]}"
}
