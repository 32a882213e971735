from harness.rollout_job import job

__all__ = ["job"]
