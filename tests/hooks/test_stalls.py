"""Plugins that hang, or that block the event loop."""

import sys

import pytest

from slimecp.errors import JobError
from slimecp.hooks import stalls

GENERATOR = """
    import threading, time
    release = threading.Event()
    async def tool():
        {fault}
    async def generate(args, sample, params):
        if sample.index == 2:
            await tool()
        await asyncio.sleep(0.01)
        sample.tokens, sample.response_length, sample.status = [1, 2, 3], 2, Sample.Status.COMPLETED
        sample.reward = 0
        return sample
"""
FLAGS = "--custom-generate-function-path plugin.generate"
DEAF = "for _ in range(2):\n            try: await asyncio.sleep(1000)\n            except BaseException: pass"


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(stalls, "TICK_SECONDS", 0.02)


@pytest.mark.parametrize("fault", ["await asyncio.Event().wait()", DEAF, "while True: time.sleep(0.01)"])
def test_a_timeout_fails_that_group_alone_and_says_where_it_was(job, caplog, fault):
    job.write_plugin(GENERATOR.format(fault=fault))
    result = job.open(f"{FLAGS} --sample-timeout-secs 0.5 --max-failed-group-share 0.5").generate(0)
    assert result.metrics["rollout/failed_groups"] == 1
    assert [sample.index for sample in result.samples][:2] == [0, 1]
    (message,) = [record.message for record in caplog.records if "Dropped" in record.message]
    assert "plugin.generate failed on sample 2" in message and "--sample-timeout-secs 0.5" in message
    assert "in generate: await tool()" in message and "in tool: " in message


def test_a_call_that_blocks_for_good_ends_the_job(job, monkeypatch):
    monkeypatch.setattr(stalls, "STUCK_SECONDS", 0.1)
    job.write_plugin(GENERATOR.format(fault="release.wait()"))
    with pytest.raises(JobError, match=r"(?s)plugin.generate failed on sample 2 .*release.wait.*cannot be interrupted"):
        job.open(f"{FLAGS} --sample-timeout-secs 0.3 --max-failed-group-share 1").generate(0)
    sys.modules["plugin"].release.set()


@pytest.mark.parametrize(
    ("limit", "pause", "words"),
    [("SLOW_SECONDS", "await asyncio.sleep", "has spent"), ("BLOCKED_SECONDS", "time.sleep", "blocked the event loop")],
)
def test_without_a_timeout_a_stalled_call_is_named_and_may_finish(job, caplog, monkeypatch, limit, pause, words):
    monkeypatch.setattr(stalls, limit, 0.2)
    job.write_plugin(GENERATOR.format(fault=f"while 'in tool' not in calls[0].text: {pause}(0.01)"))
    rollouts = job.open(FLAGS)
    job.calls.append(caplog)
    assert [sample.index for sample in rollouts.generate(0).samples] == [0, 1, 2, 3]
    (message,) = [record.message for record in caplog.records if "in tool" in record.message][:1]
    assert "plugin.generate" in message and "sample 2 " in message and words in message
