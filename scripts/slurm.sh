#!/usr/bin/env bash
# Submits a job to Slurm. It starts Ray on the allocation, saves before the time limit, and requeues until it is done.
#
#   bash scripts/slurm.sh SBATCH_OPTIONS -- python train.py FLAGS
#   bash scripts/slurm.sh SBATCH_OPTIONS -- bash scripts/run-qwen3.5-27B-128k.sh FLAGS
#
# SAVE_SECONDS is how long before the limit the job is asked to stop: one rollout's training and one save.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

options=()
while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
done
if (($# < 2)); then
    echo "usage: bash scripts/slurm.sh SBATCH_OPTIONS -- COMMAND" >&2
    exit 2
fi
shift
if [[ -d $ROOT/.venv ]]; then export PATH=$ROOT/.venv/bin:$PATH; fi

sbatch --job-name slimecp --ntasks-per-node 1 --exclusive --mem 0 --requeue --open-mode append \
    --signal "B:USR1@${SAVE_SECONDS:-1200}" "${options[@]}" <<SCRIPT
#!/usr/bin/env bash
exec python3 -m slimecp.cli.slurm ${*@Q}
SCRIPT
