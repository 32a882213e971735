"""`python -m slimecp.cli.slurm COMMAND`: what scripts/slurm.sh runs inside the allocation."""

import sys
from functools import partial

from slimecp.cli import run_command
from slimecp.cluster.slurm import main

if __name__ == "__main__":
    sys.exit(run_command(partial(main, sys.argv[1:])))
