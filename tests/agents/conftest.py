import pytest

from harness.rollout_job import job
from slimecp.generation import http
from slimecp.generation.state import GenerateState

__all__ = ["job"]


@pytest.fixture(autouse=True)
def no_earlier_job(monkeypatch):
    """An adapter takes its settings from the process's job."""
    GenerateState.clear_instance()
    monkeypatch.setattr(http, "policy", http.WITHOUT_ENGINES)
