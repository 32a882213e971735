from tests.support.rollout_job import job

__all__ = ["job"]
