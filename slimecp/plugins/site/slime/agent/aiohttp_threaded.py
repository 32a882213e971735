from slimecp.agents.serving import AppHandle, FilteredAccessLogger, run_app_in_thread

__all__ = ["AppHandle", "FilteredAccessLogger", "run_app_in_thread"]
