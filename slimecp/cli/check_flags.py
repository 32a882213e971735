"""`python -m slimecp.cli.check_flags FLAGS`: lets a launcher find a mistake before it waits for Ray."""

import sys

from slimecp.cli import run_command
from slimecp.config import parse_config


def main(argv: list[str]) -> int:
    parse_config(argv)
    return 0


if __name__ == "__main__":
    given = sys.argv[1:]  # before its keys are masked
    sys.exit(run_command(lambda: main(given)))
