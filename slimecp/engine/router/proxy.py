"""The job's own router. It has sglang-router's routes for workers.

It forwards replies byte for byte, and requests too unless they have images.
"""

import asyncio
import contextlib
import logging
import re
import resource
import secrets
import uuid
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import aiohttp
import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from slimecp.engine.router.balancer import Balancer
from slimecp.images.format import Marks
from slimecp.images.requests import mended, with_images_named

logger = logging.getLogger(__name__)

_PROMPT_FIELDS = ("input_ids", "text", "messages", "prompt", "input")
_GENERATING_ROUTES = ("/generate", "/v1/{route:.+}")
_DESCRIBING_ROUTES = ("/health_generate", "/model_info", "/get_model_info", "/server_info", "/get_server_info")
_ROUTES_TO_ALL = ("/abort_request", "/flush_cache")
_HEADERS_OF_ONE_HOP = {"host", "connection", "keep-alive", "content-length", "transfer-encoding", "expect"}
_SECONDS_TO_NOTICE_A_DEATH = 3.0  # the job looks at its engines' processes every second
MAX_BODY_BYTES = 256 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 2**30  # a token of a PNG takes up to 4 KiB
MAX_NESTING = 100
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_MEDIA = re.compile(rb'"(?:image|video|audio)_(?:data|url)"')
_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_NO_BRACKETS = bytes(set(range(256)) - _STEP.keys())


@dataclass(frozen=True)
class _Worker:
    url: str
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


class Proxy:
    def __init__(
        self,
        balancer: Balancer,
        deadline_seconds: float,
        key: str,
        is_exposed: bool = False,
        marks: Marks | None = None,
        has_images: bool = False,
    ) -> None:
        """Changing the engines needs `key`. If other machines can reach the router, so do aborts and flushes."""
        self._authorization, self._is_exposed = f"Bearer {key}".encode(), is_exposed
        self._changed = asyncio.Event()  # the set of workers. Each change makes a new event
        self._balancer, self._marks = balancer, marks
        self._most_bytes = MAX_BODY_BYTES_WITH_IMAGES if has_images else MAX_BODY_BYTES
        self._timeout = aiohttp.ClientTimeout(total=deadline_seconds, sock_connect=60)
        self._workers: dict[str, _Worker] = {}

    def application(self) -> web.Application:
        app = web.Application(client_max_size=self._most_bytes, middlewares=[self._admit])
        app.cleanup_ctx.append(self._connections)
        app.router.add_get("/health", self._health)
        app.router.add_get("/workers", self._list_workers)
        app.router.add_post("/workers", self._add_worker)
        app.router.add_delete("/workers/{id}", self._remove_worker)
        for route in (*_GENERATING_ROUTES, *_DESCRIBING_ROUTES):
            app.router.add_route("*", route, self._to_one)
        for route in _ROUTES_TO_ALL:
            app.router.add_post(route, self._to_all)
        return app

    def serve(self, host: str, port: int) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):  # a request in flight takes two
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        # A client that hangs up cancels its handler, which hangs up on the engine, which aborts the request.
        web.run_app(self.application(), host=host, port=port, backlog=65535, handler_cancellation=True, access_log=None)

    async def _connections(self, _: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)  # SGLang ends idle connections after 5 s
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=self._timeout, auto_decompress=False, skip_auto_headers=["Accept-Encoding"]
        )
        async with self._session:
            yield

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        changes_engines = request.path.startswith("/workers") and request.method != "GET"
        given = request.headers.get("Authorization", "").encode(errors="replace")
        is_control = changes_engines or (self._is_exposed and request.path in _ROUTES_TO_ALL)
        if is_control and not secrets.compare_digest(given, self._authorization):
            return _refusal(401, "this route needs the job's key, which slime's `post` supplies")
        if (request.content_length or 0) > self._most_bytes:  # aiohttp would first read that much
            return _refusal(413, f"the body is larger than the router's limit of {self._most_bytes >> 20} MiB")
        if _nests_too_deeply(await request.read()):
            return _refusal(400, f"the body is nested more than the router's limit of {MAX_NESTING} levels")
        return await handler(request)

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _next_engines(self, failures: dict[str, str]) -> list[str]:
        """Those not yet tried. While the job restarts the last engine, a request waits for it, however long."""
        while not (engines := [url for url, each in self._workers.items() if each.id not in failures]):
            seconds = _SECONDS_TO_NOTICE_A_DEATH if self._workers else self._timeout.total
            try:
                await asyncio.wait_for(self._changed.wait(), seconds)
            except TimeoutError:
                break
        return engines

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="OK")

    async def _list_workers(self, _: web.Request) -> web.Response:
        alike = {"worker_type": "regular", "is_healthy": True}
        loads = self._balancer.loads
        workers = [{"id": each.id, "url": url, "load": loads[url], **alike} for url, each in self._workers.items()]
        return web.json_response({"workers": workers, "total": len(workers)})

    async def _add_worker(self, request: web.Request) -> web.Response:
        fields = _json_object(await request.read())
        if not isinstance(fields.get("url"), str):
            return _refusal(400, 'the body must be a JSON object with the engine\'s "url"')
        worker = self._workers[fields["url"]] = _Worker(fields["url"], fields.get("api_key"), fields.get("admin_key"))
        self._announce_change()
        return web.json_response({"worker_id": worker.id, "url": worker.url}, status=202)

    async def _remove_worker(self, request: web.Request) -> web.Response:
        for worker in self._workers.values():
            if worker.id == request.match_info["id"]:
                del self._workers[worker.url]
                self._announce_change()
                return web.json_response({"worker_id": worker.id}, status=202)
        return _refusal(404, "there is no such worker")

    async def _to_one(self, request: web.Request) -> web.StreamResponse:
        """An engine that fails before its reply has begun to go out is passed over for the next."""
        try:
            body, prompt = self._read(await request.read())
        except ValueError as error:
            return _refusal(400, str(error))
        key = request.headers.get("X-SMG-Routing-Key")
        failures: dict[str, str] = {}
        while engines := await self._next_engines(failures):
            try:
                with self._balancer.engine_for(prompt, engines, key) as url:
                    return await self._relay(request, body, worker := self._workers[url])
            except aiohttp.ClientError as error:
                failures[worker.id] = f"{url} failed: {error}"
                logger.warning(failures[worker.id])
            except TimeoutError:
                return _refusal(504, f"{url} did not answer within --sglang-router-request-timeout-secs")
        return _refusal(503, "; ".join(failures.values()) or "no engine is serving")

    def _read(self, body: bytes) -> tuple[bytes, bytes]:
        """What to forward, and the prompt as JSON without its closing bracket or quote, so that a later turn's begins
        with it."""
        given = _json_object(body)
        if not given and _MEDIA.search(body):  # SGLang's parser might read it
            raise ValueError("a request with images must be a JSON object, without NaN or half a surrogate pair")
        fields = mended(given, self._marks)
        prompt = next(filter(None, map(fields.get, _PROMPT_FIELDS)), None)
        if fields is not given:
            body = orjson.dumps(fields)
            prompt = with_images_named(prompt, fields["image_data"], self._marks) if self._marks else prompt
        return body, orjson.dumps(prompt)[:-1] + b"," * isinstance(prompt, list) if prompt else b""

    async def _to_all(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()

        async def failure(worker: _Worker) -> str | None:
            try:
                async with self._send(request, body, worker) as reply:
                    return None if reply.ok else f"{worker.url} answered {reply.status}: {await reply.text()}"
            except (aiohttp.ClientError, TimeoutError) as error:
                return f"{worker.url} failed: {error}"

        failures = list(filter(None, await asyncio.gather(*map(failure, self._workers.values()))))
        return _refusal(502, "; ".join(failures)) if failures else web.json_response({"status": "success"})

    async def _relay(self, request: web.Request, body: bytes, worker: _Worker) -> web.StreamResponse:
        async with self._send(request, body, worker) as reply:
            headers = _end_to_end(reply.headers)
            if reply.content_type != "text/event-stream":
                return web.Response(body=await reply.read(), status=reply.status, headers=headers)
            stream = web.StreamResponse(status=reply.status, headers=headers)
            try:
                await stream.prepare(request)
                async for chunk in reply.content.iter_any():
                    await stream.write(chunk)
            except (aiohttp.ClientError, ConnectionError, TimeoutError):
                if request.transport:
                    request.transport.abort()  # half a stream must not pass for a whole one
            return stream

    def _send(self, request: web.Request, body: bytes, worker: _Worker) -> Any:
        headers = _end_to_end(request.headers)
        headers.pop("content-encoding", None)  # aiohttp has decoded the body
        if key := (request.path in _ROUTES_TO_ALL and worker.admin_key) or worker.api_key:
            headers["authorization"] = f"Bearer {key}"
        return self._session.request(request.method, worker.url + request.path_qs, data=body, headers=headers)


def _nests_too_deeply(body: bytes) -> bool:
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return False
    brackets = _STRING.sub(b"", body).translate(None, _NO_BRACKETS)
    return MAX_NESTING + 1 in accumulate(map(_STEP.__getitem__, brackets))


def _json_object(body: bytes) -> dict[str, Any]:
    """Empty for what is none. It is for the engine to judge a request."""
    try:
        fields = orjson.loads(body)
    except orjson.JSONDecodeError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items() if name.lower() not in _HEADERS_OF_ONE_HOP}


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)
