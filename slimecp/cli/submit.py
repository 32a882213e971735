"""`python -m slimecp.cli.submit COMMAND`: a launcher's `ray job submit` to a running cluster, without keys in it.

Ray logs and lists a job's command, so keys wait in a private file in the working directory, which the nodes see.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

from slimecp.cli import run_command
from slimecp.config.secrets import secrets_in_file


def main(argv: list[str]) -> int:
    with secrets_in_file(argv, Path.cwd()) as (command, variable):
        setting = [word for name, value in variable.items() for word in ("env", f"{name}={value}")]
        return subprocess.call(["ray", "job", "submit", "--", *setting, *command])


if __name__ == "__main__":
    sys.exit(run_command(partial(main, sys.argv[1:])))
