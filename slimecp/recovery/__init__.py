"""What stands around the training loop so that no training is lost: saves, signals and restarts."""

from slimecp.recovery.restarts import Restarts
from slimecp.recovery.saves import Saves, is_due
from slimecp.recovery.signals import stop_deferred

__all__ = ["Restarts", "Saves", "is_due", "stop_deferred"]
