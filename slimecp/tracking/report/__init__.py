"""One self-contained HTML page of the curves and samples of one run or several."""

from slimecp.tracking.report.page import write_report

__all__ = ["write_report"]
