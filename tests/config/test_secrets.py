"""Keys given as flags leave the command line."""

import json
import subprocess
import sys

from slimecp.config.secrets import move_keys_to_variables

REPORTER = """
import json, sys, psutil
from slimecp.cli import run_command
given = sys.argv[1:]
run_command(lambda: print(json.dumps([psutil.Process().cmdline(), sys.argv, sys.orig_argv])) or print(given[-2]))
"""


def test_a_command_masks_keys_in_its_own_command_line(tmp_path):
    (tmp_path / "job.py").write_text(REPORTER)
    flags = ["--sglang-api-key=first-key", "--wandb-key", "second-key", "--sglang-admin-api-key", "third-key", "--last"]
    output = subprocess.check_output([sys.executable, tmp_path / "job.py", *flags], text=True)
    listed, given = output.splitlines()
    assert given == "third-key"
    for words in json.loads(listed):
        assert (
            " ".join(words).strip().endswith("--sglang-api-key=*** --wandb-key *** --sglang-admin-api-key *** --last")
        )


def test_a_submitted_command_gets_its_keys_from_variables():
    command = ["train.py", "--sglang-api-key", "a", "--lr", "1", "--sglang-admin-api-key=b=c"]
    variables = {"SLIMECP_SGLANG_API_KEY": "a", "SLIMECP_SGLANG_ADMIN_API_KEY": "b=c"}
    assert move_keys_to_variables(command) == (["train.py", "--lr", "1"], variables)
