"""Keeps the page current while its runs go on."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic, sleep

from slimecp.errors import UsageError
from slimecp.tracking.events_file import events_path
from slimecp.tracking.report.page import write_report
from slimecp.tracking.report.runs import NoMetricsYet, metrics_files
from slimecp.tracking.samples_file import samples_path

logger = logging.getLogger(__name__)

_LEAST_REST = 10  # times what the last page took: a long run's samples are gigabytes, and the job needs the disk


def follow_report(run_dirs: Sequence[str], output: str | None, seconds: float, show: Callable[[Path], None]) -> None:
    """Until it is interrupted. `show` gets the path of the first page."""
    for run in map(Path, run_dirs):
        if not (run.exists() or (run.suffix == ".jsonl" and run.parent.is_dir())):
            raise UsageError(f"{run} does not exist. Give a job's --save folder, or its --metrics-file")
    seen, page = None, None
    try:
        while True:
            started = monotonic()
            if (state := _state(run_dirs)) != seen:
                try:
                    written = write_report(run_dirs, output, reload_seconds=seconds)
                    if page is None:
                        show(page := written)
                except NoMetricsYet as reason:
                    if seen is None:
                        logger.info("Waiting for the first metrics: %s", reason)
                seen = state
            sleep(max(seconds, _LEAST_REST * (monotonic() - started)))
    except KeyboardInterrupt:
        if page:
            write_report(run_dirs, output)  # one that no longer reloads itself
        raise


def _state(run_dirs: Sequence[str]) -> list[tuple[int, int] | None]:
    files = (each for file in metrics_files(run_dirs) for each in (file, samples_path(file), events_path(file)))
    return [_stamp(file) for file in files]


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
