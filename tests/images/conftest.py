import pytest

from harness.image_task import KEYS, noise, uri_of
from harness.rollout_job import job
from slimecp.data.tokenizer import checkpoint_tokenizer

__all__ = ["job"]


@pytest.fixture
def seeing(job, checkpoint):
    """A job on a model with a tower, whose rows have one image each: row n has `noise(n)`, of 2 x 3 tokens."""
    job.model = checkpoint("qwen3_5")
    job.tokenizer = job.engine.tokenizer = checkpoint_tokenizer(str(job.model), False)
    rows = [{"input": "<image>q", "label": "1", "images": [uri_of(noise(row))]} for row in range(1, 7)]
    job.write_rows("prompts.jsonl", rows)
    open_job = job.open
    job.open = lambda flags="", *more: open_job(flags, *KEYS, *more)
    return job
