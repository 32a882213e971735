"""Runs one job: generate, train, sync the weights, repeat. The loop is in slimecp/loop.py."""

import sys
from functools import partial

from slimecp.cli import run_command, train

if __name__ == "__main__":
    sys.exit(run_command(partial(train.main, sys.argv[1:])))
