"""Keys given as flags leave the command line."""

import ast
import json
import os
import subprocess
import sys

import pytest

from harness.jobs import ROOT
from slimecp.config.secrets import secrets_in_file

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


def test_a_submitted_command_gets_its_keys_from_a_private_file(tmp_path):
    secret = ["--sglang-api-key", "a", "--wandb-key=b=c", "--opd-teacher-urls", "x=http://u:d@h", "y=http://u:e@h"]
    reader = (
        "import sys, slimecp.config.parser as p; a = p.read_arguments(sys.argv[1:], ''); print((a.values, a.passed))"
    )
    with secrets_in_file([*secret[:2], "--lr", "1", *secret[2:]], tmp_path) as (command, variable):
        assert command == ["--lr", "1"]
        assert [path.stat().st_mode & 0o777 for path in tmp_path.glob(".slimecp-*")] == [0o600]
        output = subprocess.check_output([sys.executable, "-c", reader, *command], env=os.environ | variable, text=True)
    values = {"lr": 1, "wandb_key": "b=c", "opd_teacher_urls": tuple(secret[-2:])}
    assert ast.literal_eval(output) == (values, {"--sglang-api-key": ["a"]})
    assert not list(tmp_path.glob(".slimecp-*"))


@pytest.mark.parametrize("entry", ["train.py", "train_async.py"])
def test_a_job_gets_the_real_values(entry):
    flags = ["--train-env-vars", '{"TOKEN": "secret"}', "--no-such-flag"]
    errors = subprocess.run([sys.executable, ROOT / entry, *flags], capture_output=True, text=True).stderr
    assert "--no-such-flag" in errors and "--train-env-vars" not in errors
