"""Places and runs a job's engines and trainer ranks on Ray. No other package imports Ray."""

from slimecp.cluster.job import Job, start_job

__all__ = ["Job", "start_job"]
