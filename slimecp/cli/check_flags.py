"""`python -m slimecp.cli.check_flags FLAGS`: lets a launcher find a mistake before it waits for Ray."""

import sys
from functools import partial

from slimecp.cli import run_command
from slimecp.config import parse_config


def main(argv: list[str]) -> int:
    parse_config(argv)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(partial(main, sys.argv[1:])))
