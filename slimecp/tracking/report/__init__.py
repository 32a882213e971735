"""One self-contained HTML page of the curves and samples of one run or several."""

from slimecp.tracking.report.follow import follow_report
from slimecp.tracking.report.page import write_report

__all__ = ["follow_report", "write_report"]
