"""`slimecp plan`: whether a job fits in GPU memory, and how fast it is. Exits 0 if it fits and 1 if it does not."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from slimecp.config import Config, parse_config
from slimecp.errors import UsageError
from slimecp.generation.preflight import check_plan_flags, check_plugins_and_engines
from slimecp.planner.iteration_plan import plan_iteration
from slimecp.planner.iteration_report import iteration_json, iteration_lines
from slimecp.planner.lengths import Lengths, batch_shape
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_json, plan_text
from slimecp.tracking.past_lengths import past_lengths

_LONGEST_MEDIAN = 1 << 26
_HELP = """\
slimecp plan FLAGS [--gpu-memory-gib 80] [--json] tells whether train.py's job fits, and how fast.
With --median-response-len N, or --lengths-from an earlier run's folder, it estimates generation too, and suggests the
fastest job on the same GPUs.
With --check it also imports the plugins and has SGLang's parser check every --sglang-* flag.
"""


def main(argv: Sequence[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print(_HELP)
    options, flags = _own_options(argv)
    config = parse_config(flags, purpose="plan")
    check_plan_flags(config)
    lengths = _lengths(options, config)
    if options.check:
        with redirect_stdout(sys.stderr):  # a plugin may print as it is imported
            check_plugins_and_engines(config)
    plan = make_plan(config)
    whole = plan_iteration(plan, flags, lengths) if lengths else None
    if options.json:
        print(json.dumps(plan_json(plan) | iteration_json(whole), indent=2))
    else:
        print("\n".join([plan_text(plan), "", *iteration_lines(plan, whole)]).rstrip())
    return 0 if plan.fits else 1


def _own_options(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """And the job's flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--check", action="store_true")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--median-response-len", type=int)
    source.add_argument("--lengths-from", type=Path)
    try:
        return parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise UsageError(str(error).replace("argument ", "")) from None


def _lengths(options: argparse.Namespace, config: Config) -> Lengths | None:
    if options.lengths_from:
        return past_lengths(options.lengths_from.expanduser(), *batch_shape(config))
    if (median := options.median_response_len) is None:
        return None
    if not 1 <= median <= _LONGEST_MEDIAN:
        raise UsageError(f"--median-response-len must be from 1 to {_LONGEST_MEDIAN:,}, not {median}")
    return Lengths.around(median)
