"""Like train.py, but generates the next rollout while it trains on this one."""

import sys
from functools import partial

from slimecp.cli import run_command, train

if __name__ == "__main__":
    sys.exit(run_command(partial(train.main, sys.argv[1:], asynchronous=True)))
