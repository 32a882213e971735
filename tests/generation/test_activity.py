import logging
import re
import threading

import pytest

from harness.scripted_engine import Reply
from slimecp.engine.load import Load
from slimecp.generation import activity
from slimecp.generation.activity import seconds_left

STREAMING = "--custom-generate-function-path slime.rollout.sglang_streaming_rollout.generate_streaming"


@pytest.mark.parametrize("flags", ["", "--fully-async --max-weight-staleness 0"])
def test_a_long_wait_shows_the_engines_at_work(job, monkeypatch, caplog, flags):
    monkeypatch.setattr(activity, "PROGRESS_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "slimecp")
    line = r"Generating for \d+ s \| 1 of 2 groups \| [\d,]+ tokens/s "
    line += r"\| 5 requests running, 3 queued \| cache 50% \| about"
    was_shown = threading.Event()

    def loads():
        if re.search(line, caplog.text):
            was_shown.set()
        return {"a": Load(4, 3, 0.75, 0), "b": Load(1, 0, 0.25, 0)}

    job.engine.loads, job.engine.was_shown = loads, was_shown
    job.write_plugin("""
        from slime.rollout.sglang_rollout import GenerateState
        async def grade(args, sample):
            if sample.group_index:
                assert await asyncio.to_thread(GenerateState(args).engines.was_shown.wait, 60)
            return 1.0
    """)
    job.engine.script = lambda *_: Reply("ok", meta_info={"num_retractions": 2})
    metrics = job.open(f"--custom-rm-path plugin.grade {flags}").generate(0).metrics
    found = {name.removeprefix("rollout/engine/"): value for name, value in metrics.items() if "/engine/" in name}
    assert found.pop("tokens_per_sec") > 0
    levels = {"running_requests": 5, "queued_requests": 3, "cache_use_mean": 0.5, "cache_use_max": 0.75}
    assert found == pytest.approx(levels | {"retractions": 8})


def test_a_streamed_request_carries_the_key_and_its_reply_is_counted(job):
    job.engine.key, job.engine.script = "key", lambda *_: Reply("ok", meta_info={"num_retractions": 1})
    assert job.open(STREAMING).generate(0).metrics["rollout/engine/retractions"] == 4
    assert [request["stream"] for request in job.engine.requests] == [True] * 4
    assert {headers["Authorization"] for headers in job.engine.headers} == {"Bearer key"}


def test_the_time_left_knows_of_the_last_batchs_long_tail():
    so_far, last_time = {0.0: 0.0, 0.5: 10.0}, {0.0: 0.0, 0.5: 12.0, 0.75: 20.0, 1.0: 100.0}
    assert seconds_left(so_far, 15.0, last_time) == 83
    assert seconds_left(so_far, 15.0, {}) == 15
    assert seconds_left(so_far, 200.0, last_time) == 200  # this batch is the slower
    assert seconds_left({0.0: 0.0}, 15.0, {}) is None
