"""Brings a reply to the agent: at once when it is finished, or as a stream that stays alive meanwhile."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from aiohttp import web

from slimecp.agents.adapters.protocol import Completion, Exchange, Refusal

PING_SECONDS = 5.0


class Whole:
    engine_attempts = 1  # the agent's client has its own retries

    def __init__(self, request: web.Request, exchange: Exchange) -> None:
        self._request, self._exchange = request, exchange

    async def wait[Result](self, work: Coroutine[Any, Any, Result], prompt_tokens: int) -> Result:
        return await work

    async def send(self, completion: Completion) -> web.StreamResponse:
        """Raises ConnectionError if the client has left."""
        response = web.json_response(self._exchange.reply(completion))
        await response.prepare(self._request)
        await response.write_eof()
        return response

    async def refuse(self, refusal: Refusal) -> web.StreamResponse:
        return refusal.response()


class Stream:
    """Clients give up on a silent call after ten minutes, and a busy engine's queue can be longer than that."""

    engine_attempts = 3  # as a client would make, which it does not once it has the headers

    def __init__(self, request: web.Request, exchange: Exchange) -> None:
        self._request, self._exchange = request, exchange
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        self._response = web.StreamResponse(headers=headers)

    async def wait[Result](self, work: Coroutine[Any, Any, Result], prompt_tokens: int) -> Result:
        task = asyncio.create_task(work)
        try:
            await self._response.prepare(self._request)
            await self._response.write(self._exchange.opening(prompt_tokens).encode())
            while not (await asyncio.wait([task], timeout=PING_SECONDS))[0]:
                await self._response.write(self._exchange.ping().encode())
            return task.result()
        finally:
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)  # it aborts the engine's request

    async def send(self, completion: Completion) -> web.StreamResponse:
        """In one write: a client may hang up at the last event, and the turn still has to be recorded."""
        await self._response.write_eof("".join(self._exchange.events(completion)).encode())
        return self._response

    async def refuse(self, refusal: Refusal) -> web.StreamResponse:
        await self._response.write_eof(self._exchange.failure(refusal).encode())
        return self._response
