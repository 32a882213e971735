"""What stands around the training loop so that no training is lost: saves, signals, resumes and restarts."""

from slimecp.recovery.evaluations import Evaluations
from slimecp.recovery.exports import check_export_folder
from slimecp.recovery.folder_lock import FolderLock
from slimecp.recovery.restarts import Restarts
from slimecp.recovery.resume import as_resumed, from_own_checkpoint, log_changes
from slimecp.recovery.saves import Saves, is_due
from slimecp.recovery.signals import stop_deferred

__all__ = [
    "Evaluations",
    "FolderLock",
    "Restarts",
    "Saves",
    "as_resumed",
    "check_export_folder",
    "from_own_checkpoint",
    "is_due",
    "log_changes",
    "stop_deferred",
]
