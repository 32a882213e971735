"""`slimecp report`: writes one HTML page of the curves and samples of one run or several."""

import argparse
from functools import partial

from slimecp.tracking.report import follow_report, write_report

_INTERVAL, _LONGEST_INTERVAL = 30.0, 86_400


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "slimecp report", description="Write one self-contained HTML page of one or more runs.", allow_abbrev=False
    )
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="a job's --save folder, or its --metrics-file")
    parser.add_argument(
        "-o", "--output", help="default: report.html in the run's folder, or in the working directory for several runs"
    )
    parser.add_argument("--follow", action="store_true", help="keep the page current, until Ctrl-C")
    parser.add_argument("--interval", type=float, metavar="SECONDS", help=f"between updates; default: {_INTERVAL:g}")
    args = parser.parse_intermixed_args(argv)
    if args.interval is not None and not (args.follow and 0 < args.interval <= _LONGEST_INTERVAL):
        parser.error(f"--interval needs --follow, and must be above 0 and at most {_LONGEST_INTERVAL}")
    if args.follow:
        follow_report(args.runs, args.output, args.interval or _INTERVAL, partial(print, flush=True))
    else:
        print(write_report(args.runs, args.output))
    return 0
