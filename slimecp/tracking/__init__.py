"""Where metrics and messages go."""

from slimecp.tracking.console import set_up_logging
from slimecp.tracking.tracker import Tracker

__all__ = ["Tracker", "set_up_logging"]
