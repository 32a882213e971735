"""The job's own router: what it forwards, and to which engine."""

import asyncio
import contextlib
import io
import json
import random
from collections import Counter

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from slimecp.engine.options import uses_stock_router
from slimecp.engine.router import proxy
from slimecp.engine.router.balancer import Balancer
from slimecp.engine.router.proxy import Proxy
from tests.engine.setups import job_config, shapes_only

SYSTEM = b"You may call tools. " * 200


class Requests:
    """Requests that stay in flight until they are finished."""

    def __init__(self, engines, group_size, groups):
        self.engines = [f"engine {index}" for index in range(engines)]
        self.balancer = Balancer(group_size, groups)
        self.open = []

    def post(self, prompt, key=None):
        choice = self.balancer.engine_for(prompt, self.engines, key)
        self.open.append((choice, choice.__enter__()))
        return self.open[-1][1]

    def finish(self):
        while self.open:
            self.open.pop()[0].__exit__(None, None, None)

    def loads(self):
        counts = Counter(engine for _, engine in self.open)
        return sorted(counts[engine] for engine in self.engines)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("engines", "group_size", "groups"), [(4, 8, 40), (3, 16, 32), (8, 1, 100)])
def test_groups_stay_whole_and_engines_even_in_any_order_of_arrival(seed, engines, group_size, groups):
    requests, homes = Requests(engines, group_size, groups), set()
    arrivals = list(range(groups)) * group_size
    random.Random(seed).shuffle(arrivals)
    for group in arrivals:
        homes.add((group, requests.post(SYSTEM + b"%d" % group)))
    assert len(homes) == groups
    assert requests.loads()[-1] <= 1.15 * requests.loads()[0]
    requests.finish()
    assert set(requests.balancer.loads.values()) == {0}


@pytest.mark.parametrize(("groups", "prompts"), [(8, 1), (2, 2), (1, 1)], ids=["one prompt", "two groups", "one group"])
def test_no_engine_idles_for_want_of_different_prompts(groups, prompts):
    requests = Requests(4, 8, groups)
    for sample in range(8 * groups):
        requests.post(b"%d" % (sample % prompts))
    assert requests.loads() == [2 * groups] * 4


def test_later_turns_return_to_the_engine_of_the_first():
    requests = Requests(4, 2, 8)
    prompts = [SYSTEM + b"%d?" % group for group in range(8) for _ in range(2)]
    homes = [requests.post(prompt) for prompt in prompts]
    for growth in (1, 3000):
        requests.finish()
        prompts = [prompt + b"%d" % sample * growth for sample, prompt in enumerate(prompts)]
        order = sorted(range(16), key=lambda sample: sample * 3 % 16)
        assert [requests.post(prompts[sample]) for sample in order] == [homes[sample] for sample in order]


def test_a_prompt_that_all_others_begin_with_does_not_draw_them_to_its_engine():
    requests = Requests(4, 4, 100)
    requests.post(SYSTEM)
    requests.finish()
    for sample in range(400):
        requests.post(SYSTEM + b"%d?" % (sample // 4))
    assert requests.loads()[-1] <= 1.2 * requests.loads()[0]


def test_a_key_keeps_its_engine_until_that_is_gone():
    requests = Requests(3, 1, 30)
    (home,) = {requests.post(b"%d" % turn, key="session") for turn in range(9)}
    requests.engines.remove(home)
    assert requests.post(b"0", key="session") != home


def test_old_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr("slimecp.engine.router.balancer._PROMPTS_KEPT", 5)
    requests = Requests(2, 1, 2)
    for prompt in range(50):
        requests.post(b"%d" % prompt * 2000)
    assert len(requests.balancer._homes) == len(requests.balancer._tail_lengths) == 5


KEY = {"Authorization": "Bearer router-key"}


async def register(client, engine):
    worker = {"url": str(engine.make_url("")), "api_key": "the-key", "admin_key": "the-admin-key"}
    assert (await client.post("/workers", json=worker, headers=KEY)).ok


def through_router(scenario, *handlers, is_exposed=False):
    """Runs `scenario(client, engines)` against a router with one engine for each handler."""

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            router = TestServer(Proxy(Balancer(1, 8), 60, "router-key", is_exposed).application())
            client = await stack.enter_async_context(TestClient(router))
            engines = []
            for handler in handlers:
                app = web.Application(client_max_size=0)
                app.router.add_route("*", "/{route:.*}", handler)
                engines.append(await stack.enter_async_context(TestServer(app)))
                await register(client, engines[-1])
            await asyncio.wait_for(scenario(client, engines), 60)

    asyncio.run(run())


async def echo(request):
    return web.Response(body=await request.read(), status=418, headers={"Seen": request.headers["Authorization"]})


@pytest.mark.parametrize("route", ["/generate", "/v1/chat/completions"])
def test_bodies_and_replies_pass_byte_for_byte(route):
    async def scenario(client, _):
        unheard_of = {"input_ids": [7] * 300_000, "cache_salt": 2**70, "sampling_params": {"logit_bias": {"5": -1e999}}}
        for body in (json.dumps(unheard_of).encode(), b"not JSON", b"[1]"):
            reply = await client.post(route, data=body)
            assert (reply.status, await reply.read(), reply.headers["Seen"]) == (418, body, "Bearer the-key")
        assert "the-key" not in await (await client.get("/workers")).text()
        assert (await client.post("/update_weights_from_disk")).status == 404

    through_router(scenario, echo)


def test_a_dead_engine_is_passed_over_and_the_last_one_is_named():
    async def scenario(client, engines):
        last = str(engines[1].make_url(""))
        await engines[0].close()
        assert [(await client.post("/generate", json={"text": text})).status for text in "abc"] == [418] * 3
        await engines[1].close()
        reply = await client.post("/generate", json={"text": "a"})
        assert reply.status == 503 and last in await reply.text()

    through_router(scenario, echo, echo)


def test_a_stream_arrives_as_it_is_made_and_its_breaking_off_shows():
    got_first = asyncio.Event()

    async def stream(request):
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(b"data: 1\n")
        await got_first.wait()
        request.transport.abort()
        return reply

    async def scenario(client, _):
        reply = await client.post("/generate", json={"stream": True})
        assert await reply.content.readline() == b"data: 1\n"
        got_first.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()

    through_router(scenario, stream)


def test_a_client_that_hangs_up_frees_the_engine():
    began, ended = asyncio.Event(), asyncio.Event()

    async def forever(_):
        began.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    async def scenario(client, _):
        request = asyncio.ensure_future(client.post("/generate", json={"text": "a"}))
        await began.wait()
        request.cancel()
        await ended.wait()
        assert (await (await client.get("/workers")).json())["workers"][0]["load"] == 0

    through_router(scenario, forever)


def test_an_abort_reaches_every_engine():
    told = []

    async def note(request):
        assert request.headers["Authorization"] == "Bearer the-admin-key"
        told.append(await request.json())
        return web.Response()

    async def scenario(client, _):
        assert (await client.post("/abort_request", json={"rid": "r"})).ok
        assert told == [{"rid": "r"}] * 2

    through_router(scenario, note, note)


@pytest.mark.parametrize(
    ("flags", "stock"),
    [
        ("", False),
        ("--router-host 127.0.0.1 --router-policy=consistent_hashing", False),
        ("--router-policy round_robin", True),
        ("--router-dp-aware", True),
        ("--sglang-router-ip 127.0.0.1 --sglang-router-port 9", True),
    ],
)
def test_sglang_router_runs_only_for_flags_that_need_it(tmp_path, flags, stock):
    assert uses_stock_router(job_config(shapes_only(tmp_path), *flags.split())) == stock


@pytest.mark.parametrize("is_exposed", [False, True])
def test_control_routes_need_the_key(is_exposed):
    async def scenario(client, _):
        (worker,) = (await (await client.get("/workers")).json())["workers"]
        for headers in ({}, {"Authorization": "Bearer other"}):
            assert (await client.post("/workers", json={"url": "http://127.0.0.1:1"}, headers=headers)).status == 401
            assert (await client.delete(f"/workers/{worker['id']}", headers=headers)).status == 401
            for route in ("/abort_request", "/flush_cache"):
                assert ((await client.post(route, headers=headers)).status == 401) == is_exposed
        assert (await client.post("/flush_cache", headers=KEY)).status != 401

    through_router(scenario, echo, is_exposed=is_exposed)


def test_a_request_waits_while_the_last_engine_is_restarted():
    async def scenario(client, engines):
        (worker,) = (await (await client.get("/workers")).json())["workers"]
        assert (await client.delete(f"/workers/{worker['id']}", headers=KEY)).ok
        request = asyncio.ensure_future(client.post("/generate", json={"text": "a"}))
        assert not (await asyncio.wait([request], timeout=0.3))[0]
        await register(client, engines[0])
        assert (await request).status == 418

    through_router(scenario, echo)


def test_a_body_past_the_limits_is_refused(monkeypatch):
    monkeypatch.setattr(proxy, "MAX_BODY_BYTES", 2**20)

    async def chunks():
        yield b" " * 2**21

    async def scenario(client, _):
        async def outcome(body):
            reply = await client.post("/generate", data=body)
            return reply.status, "limit" in await reply.text()

        assert await outcome(b'{"text":' + b"[" * 99 + b"]" * 99 + b"}") == (418, False)
        assert await outcome(json.dumps({"text": '\\"[' * 1000, "other": [[1]] * 1000})) == (418, False)
        assert await outcome(b'{"text":' + b"[" * 100 + b"]" * 100 + b"}") == (400, True)
        assert await outcome(b"[" * 10**6) == (400, True)
        assert await outcome(io.BytesIO(b" " * 2**21)) == (413, True)
        assert (await outcome(chunks()))[0] == 413

    through_router(scenario, echo)
