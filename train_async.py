"""Like train.py, but generates the next rollout while it trains on this one."""

import sys

from slimecp.cli import run_command, train

if __name__ == "__main__":
    sys.exit(run_command(lambda: train.main(sys.argv[1:], asynchronous=True)))
