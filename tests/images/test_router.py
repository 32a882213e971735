"""What the job's router does with images, whichever client a plugin posts with."""

import asyncio
import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from slimecp.engine.router.balancer import Balancer
from slimecp.engine.router.proxy import Proxy
from slimecp.images.format import PAD, PLACEHOLDER, Marks

MARKS = Marks(start=1, pad=2, end=3, video_pad=4)
ONE, EXPANDED = [9, 1, 2, 3], [9, 1, 2, 2, 2, 2, 3]
A, B = "data:image/png;base64,AAAA", "data:image/png;base64,BBBB"


def forwarded(*requests, route="/generate"):
    """For each, the status, and the engine with the body that it got, or else the refusal."""

    async def echo(request):
        return web.json_response([request.host, await request.json()])

    async def post_all():
        apps = [web.Application() for _ in range(2)]
        for app in apps:
            app.router.add_post(route, echo)
        router = Proxy(Balancer(group_size=2, groups=2), 30, "key", marks=MARKS).application()
        async with TestServer(apps[0]) as one, TestServer(apps[1]) as two, TestClient(TestServer(router)) as client:
            for engine in (one, two):
                worker = {"url": f"http://127.0.0.1:{engine.port}"}
                await client.post("/workers", json=worker, headers={"Authorization": "Bearer key"})
            replies = [await client.post(route, data=json.dumps(request)) for request in requests]
            return [(reply.status, await reply.json()) for reply in replies]

    return asyncio.run(post_all())


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"input_ids": EXPANDED + ONE, "image_data": [A, B]}, {"input_ids": ONE * 2}),
        ({"input_ids": ONE, "image_data": "/9j/"}, {"image_data": ["data:image/png;base64,/9j/"]}),
        ({"text": PLACEHOLDER.replace(PAD, PAD * 4), "image_data": [A]}, {"text": PLACEHOLDER}),
        ({"text": "<image>q", "image_data": [A]}, {"text": PLACEHOLDER + "q"}),
        ({"input_ids": [EXPANDED, [2, 2]], "image_data": [[A], None]}, {"input_ids": [ONE, [2, 2]]}),
        ({"input_ids": EXPANDED}, {}),
    ],
)
def test_an_engine_gets_one_placeholder_for_each_image(given, sent):
    ((status, (_, body)),) = forwarded(given | {"rid": "kept"})
    assert (status, body) == (200, given | sent | {"rid": "kept"})


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"input_ids": [*EXPANDED, 2], "image_data": [A]}, "as text"),
        ({"text": PLACEHOLDER + PAD, "image_data": [A]}, "as text"),
        ({"input_ids": EXPANDED * 2, "image_data": [A]}, "2 times .*, but there are 1 images"),
        ({"input_ids": ONE, "image_data": ["http://127.0.0.1:1/a.png"]}, "fetch no address"),
        ({"input_ids": ONE, "image_data": ["/data/a.png"]}, "open no path"),
        ({"input_ids": ONE, "image_data": [{"url": A}]}, "must be a data URI"),
        ({"input_ids": ONE, "image_data": [A], "top_p": float("nan")}, "without NaN"),
        ({"input_ids": ONE, "video_data": ["a.mp4"]}, "video is not supported"),
        ({"input_ids": ONE, "audio_data": ["a.wav"]}, "audio is not supported"),
        ({"messages": [{"content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1"}}]}]}, "address"),
    ],
)
def test_what_would_hang_an_engine_or_make_it_fetch_is_refused(request_, message):
    ((status, body),) = forwarded(request_, route="/v1/chat/completions" if "messages" in request_ else "/generate")
    assert status == 400
    assert re.search(message, body["error"]["message"])


def test_equal_tokens_over_other_images_are_another_prompt():
    first_turns = [{"input_ids": EXPANDED, "image_data": [image]} for image in (A, B, B, A)]
    second_turns = [{"input_ids": EXPANDED * 2, "image_data": [image, A]} for image in (B, A)]
    a, b, *others = (engine for _, (engine, _) in forwarded(*first_turns, *second_turns))
    assert a != b
    assert others == [b, a, b, a]
