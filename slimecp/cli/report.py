"""`slimecp report`: writes one HTML page of the curves and samples of one run or several."""

import argparse

from slimecp.tracking.report import write_report


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "slimecp report", description="Write one self-contained HTML page of one or more runs.", allow_abbrev=False
    )
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="a job's --save folder, or its --metrics-file")
    parser.add_argument(
        "-o", "--output", help="default: report.html in the run's folder, or in the working directory for several runs"
    )
    args = parser.parse_intermixed_args(argv)
    print(write_report(args.runs, args.output))
    return 0
