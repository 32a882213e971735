"""`slimecp plan`: whether a job fits in GPU memory. Exits 0 if it does and 1 if it does not."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from slimecp.config import parse_config
from slimecp.generation.preflight import check_plan_flags, check_plugins_and_engines
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_json, plan_text


def main(argv: Sequence[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print("slimecp plan FLAGS [--gpu-memory-gib 80] [--json] tells whether train.py's job fits, and how fast.")
        print("With --check it also imports the plugins and has SGLang's parser check every --sglang-* flag.\n")
    config = parse_config([word for word in argv if word not in ("--json", "--check")], purpose="plan")
    check_plan_flags(config)
    if "--check" in argv:
        with redirect_stdout(sys.stderr):  # a plugin may print as it is imported
            check_plugins_and_engines(config)
    plan = make_plan(config)
    print(json.dumps(plan_json(plan), indent=2) if "--json" in argv else plan_text(plan))
    return 0 if plan.fits else 1
