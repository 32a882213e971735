import asyncio
import json
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from harness.scripted_engine import Reply, ScriptedEngine
from slimecp.generation import http

NO_TOKENIZER = SimpleNamespace(decode=lambda tokens: "")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(http, "RETRY_SECONDS", 0.001)
    with closing(ScriptedEngine(NO_TOKENIZER)) as server:
        yield server


def test_replies_are_json_or_else_text(server):
    replies = iter([Reply('{"a": 1}'), Reply("plain")])
    server.script = lambda prompt, request: next(replies)
    assert asyncio.run(http.post(f"{server.url}/raw", {"ids": np.arange(2)})) == {"a": 1}
    assert asyncio.run(http.get(f"{server.url}/raw")) == "plain"
    assert server.requests == [{"ids": [0, 1]}, {}]


def test_numbers_travel_as_pythons_json_carries_them(server):
    values = {"big": 2**70 + 1, "nan": float("nan"), "low": -float("inf"), "half": "\ud83d", "score": np.float32(0.5)}
    server.script = lambda prompt, request: Reply(json.dumps(request))
    assert repr(asyncio.run(http.post(f"{server.url}/raw", values))) == repr(values | {"score": 0.5})


def test_retries_are_logged_without_a_flood_or_credentials(server, caplog):
    replies = iter([Reply("busy", status=503)] * 5 + [Reply("ok")])
    server.script = lambda prompt, request: next(replies)
    assert asyncio.run(http.post(f"{server.url}/raw?token=hidden", {})) == "ok"
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("WARNING", f"Retrying {server.url}/raw, with 1 of 60 attempts used, after status 503: busy")
    ]


def test_a_field_that_sglang_router_would_drop_is_an_error(job):
    job.open("--router-balance-abs-threshold 4")
    url, job.engine.script = f"{job.engine.url}/generate", lambda prompt, request: Reply("ok")
    usual = {"text": "a", "return_routed_experts": False, "sampling_params": {"max_new_tokens": 9}}
    assert asyncio.run(http.post(url, usual))["text"] == "ok"
    with pytest.raises(http.RequestError, match="would drop cache_salt, logit_bias from"):
        asyncio.run(http.post(url, usual | {"cache_salt": "x", "sampling_params": {"logit_bias": {5: -1}}}))


def test_proxy_variables_are_ignored(server, monkeypatch):
    with closing(ScriptedEngine(NO_TOKENIZER)) as proxy:
        for name in ("http_proxy", "all_proxy", "no_proxy"):
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, "" if name == "no_proxy" else proxy.url)
        assert asyncio.run(http.post(f"{server.url}/raw", {})) == "ok"
        assert (len(server.requests), proxy.requests) == (1, [])


def test_a_server_that_never_answers_meets_the_deadline(server, monkeypatch):
    server.script = lambda prompt, request: Reply(hang=True)
    monkeypatch.setattr(http, "policy", replace(http.policy, deadline_seconds=0.05))
    with pytest.raises(http.RequestError, match="failed 2 times: no reply before the deadline"):
        asyncio.run(http.post(f"{server.url}/raw", {}, max_retries=2))


def test_no_pool_limit_holds_requests_back(server):
    server.script = lambda prompt, request: Reply("1", hang=True)

    async def all_in_flight(count):
        replies = asyncio.gather(*(http.post(f"{server.url}/raw", {}) for _ in range(count)))
        while server.running < count:
            await asyncio.sleep(0.01)
        server.abort_all()
        return sum(await replies)

    assert asyncio.run(asyncio.wait_for(all_in_flight(1100), 60)) == 1100


@pytest.mark.parametrize("address", ["http://me:SECRET@{}/raw", "http://{}/raw?key=SECRET", "http://me:SECRET@{}x/"])
def test_a_failed_request_does_not_show_its_key(job, address):
    job.engine.script = lambda *_: Reply(status=400)
    with pytest.raises(http.RequestError, match="was refused") as failure:
        asyncio.run(http.post(address.format(job.engine.url.removeprefix("http://")), {}))
    assert "SECRET" not in str(failure.value)
