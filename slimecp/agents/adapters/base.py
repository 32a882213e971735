"""Serves an agent's calls from SGLang, and records them by session."""

import asyncio
import contextlib
import functools
import inspect
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar

from aiohttp import web

from slimecp.agents.adapters import sampling
from slimecp.agents.adapters.delivery import Stream, Whole
from slimecp.agents.adapters.protocol import MODEL, Call, Completion, Exchange, Refusal, api_key, assistant_message
from slimecp.agents.adapters.registry import OpenSession, Registry
from slimecp.agents.history import History, Message
from slimecp.agents.images import FarTooLong, SessionImages, refuse_other_media
from slimecp.agents.prompts import Conversation, PromptWriter
from slimecp.agents.reply_format import Reading, ReplyFormat
from slimecp.agents.session import Prompt, Sampled
from slimecp.agents.trajectory import TurnRecord
from slimecp.data.tokenizer import Tokenizer
from slimecp.generation import http
from slimecp.images.decoding import off_the_loop
from slimecp.sample import Sample

logger = logging.getLogger(__name__)

_MAX_BODY_BYTES = 64 * 2**20
_MAX_BODY_BYTES_WITH_IMAGES = 2**30
_DEFAULT_SESSION = "default"
_TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class _Question:
    session: OpenSession
    call: Call
    history: History
    prompt: Prompt
    params: dict[str, Any]


class BaseAdapter:
    apis: ClassVar[tuple[type[Exchange], ...]] = ()  # they share the adapter's sessions
    counting_apis: ClassVar[tuple[type[Exchange], ...]] = ()  # those that also have `/count_tokens`

    def __init__(
        self,
        *,
        tokenizer: Tokenizer,
        sglang_url: str,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        max_turns_per_sid: int | None = None,
        fork_threshold_tokens: int | None = None,
        debug_callback: Callable[..., Any] | None = None,
    ) -> None:
        if fork_threshold_tokens:
            logger.info("fork_threshold_tokens has no effect: an adapter trains on every turn")
        self.tokenizer, self.sglang_url, self.debug_callback = tokenizer, sglang_url.rstrip("/"), debug_callback
        self.manager = Registry(max_turns_per_sid)
        self._format = ReplyFormat.of(
            tokenizer,
            tool_parser or sampling.job_setting("sglang_tool_call_parser"),
            reasoning_parser or sampling.job_setting("sglang_reasoning_parser"),
        )
        self.tool_parser, self.reasoning_parser = self._format.tool_parser, self._format.reasoning_parser
        self._writer = PromptWriter(tokenizer, self._format.template_knows_reasoning)
        self._started = int(time.time())
        self._image_format = sampling.image_format()
        self._most_bytes = _MAX_BODY_BYTES_WITH_IMAGES if self._image_format else _MAX_BODY_BYTES
        self.app = web.Application(client_max_size=self._most_bytes, middlewares=[_answer_refusals])
        self.app.add_routes([web.get("/healthz", _healthy), web.get("/v1/models", self._list_models)])
        for api in self.apis:
            self.app.router.add_post(api.route, functools.partial(self._serve, api))
        for api in self.counting_apis:
            self.app.router.add_post(f"{api.route}/count_tokens", functools.partial(self._count_tokens, api))

    def open_session(
        self,
        sid: str,
        *,
        sampling_defaults: Mapping[str, Any] | None = None,
        max_context_tokens: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`sid` is the agent's API key. `chat_template_kwargs` go over the job's, and a request's over both."""
        defaults, options = dict(sampling_defaults or {}), dict(chat_template_kwargs or {})
        self.manager.open(OpenSession(sid, defaults, max_context_tokens or 0, options))

    async def shutdown_session(self, sid: str, *, wait_timeout: float = 5.0) -> None:
        await self.manager.close(sid, wait_timeout)

    async def drop_session(self, sid: str, *, wait_timeout: float = 5.0) -> None:
        await self._end(sid, wait_timeout)

    async def finish_session(
        self,
        sid: str,
        *,
        base_sample: Sample,
        reward: Any = 0.0,
        extra_metadata: Mapping[str, Any] | None = None,
        wait_timeout: float = 5.0,
    ) -> list[Sample]:
        """A session that an engine cut short gives one aborted sample without a reward."""
        session = await self._end(sid, wait_timeout)
        if session is None:
            return []
        return await asyncio.to_thread(self._samples, session, base_sample, reward, dict(extra_metadata or {}))

    async def _end(self, sid: str, wait_timeout: float) -> OpenSession | None:
        try:
            await self.shutdown_session(sid, wait_timeout=wait_timeout)
        finally:
            session = self.manager.drop_session(sid)
        return session

    def _samples(self, session: OpenSession, base: Sample, reward: Any, metadata: dict[str, Any]) -> list[Sample]:
        temperature = sampling.temperature_of(session.sampling_defaults)
        if sampling.job_setting("rollout_temperature") not in (None, temperature):  # the job will not train on these
            metadata["sampling_temperature"] = temperature
        samples = session.record.samples(base, reward, metadata)
        for sample in (each for each in samples if each.response_length):
            sample.response = self.tokenizer.decode(sample.tokens[-sample.response_length :], skip_special_tokens=False)
        return samples

    async def _serve(self, api: type[Exchange], request: web.Request) -> web.StreamResponse:
        session, exchange = await self._admit(api, request)
        streamed = exchange.body.get("stream") or "text/event-stream" in request.headers.get("Accept", "")
        delivery: Whole | Stream = Stream(request, exchange) if streamed else Whole(request, exchange)
        with self.manager.turn(session):
            try:
                question = await self._read(session, exchange)
            except Refusal as refusal:
                session.record.ran_out |= refusal.body["error"]["code"] == _TOO_LONG
                raise
            try:
                return await self._answer(question, delivery)
            except ConnectionError:  # an agent that never saw the turn did not act on it
                return web.Response(status=499)

    async def _admit(self, api: type[Exchange], request: web.Request) -> tuple[OpenSession, Exchange]:
        key = api_key(request)
        session = self.manager.find(key, request.remote) if key else None  # before a stranger's body is read
        try:
            text = await request.read()
        except web.HTTPRequestEntityTooLarge:
            if session:
                session.record.ran_out = True
            limit = f"prompt is too long: a request may have {self._most_bytes >> 20} MiB"
            raise Refusal(413, "request_too_large", limit, _TOO_LONG) from None
        with _as_bad_request():
            exchange = api(json.loads(text))
            sid = key or str(exchange.session_id() or _DEFAULT_SESSION)
        return session or self.manager.find(sid, request.remote), exchange

    async def _read(self, session: OpenSession, exchange: Exchange) -> _Question:
        context = _context_of(session)
        with _as_bad_request():
            refuse_other_media(exchange.body)
            if self._image_format:
                session.record.images = session.record.images or SessionImages(self._image_format)
                await off_the_loop(session.record.images.take_from, exchange.body, context)
            call = exchange.call()
            options = self._template_options(session, call)
            conversation = Conversation(call.messages, call.tools, options, session.record.images)
            history = History.of(call.messages, call.tools, conversation.options)
            echoed = session.record.echoed_turn(call.messages, history)
            prompt = await asyncio.to_thread(self._writer.write, conversation, echoed, history.last_reply, context)
            room = context - len(prompt.tokens) if context else None
            params = sampling.sampling_params(session.sampling_defaults, call, room)
        return _Question(session, call, history, prompt, params)

    def _template_options(self, session: OpenSession, call: Call) -> dict[str, Any]:
        asked = dict(call.template_options or {})
        if asked and (own := asked.keys() & inspect.signature(self.tokenizer.apply_chat_template).parameters):
            raise ValueError(f"chat_template_kwargs holds variables of the template, and may not set {sorted(own)}")
        thinking = {} if call.thinking is None else {self._format.thinking_option: call.thinking}
        return {
            **(sampling.job_setting("apply_chat_template_kwargs") or {}),
            **session.template_options,
            **thinking,
            **asked,
        }

    async def _answer(self, question: _Question, delivery: Whole | Stream) -> web.StreamResponse:
        call, prompt_tokens = question.call, len(question.prompt.tokens)
        try:
            sampled, reading = await delivery.wait(self._generate(question, delivery.engine_attempts), prompt_tokens)
        except Refusal as refusal:
            return await delivery.refuse(refusal)
        output = reading.output
        stop_text = reading.stop_text if reading.stop_text in sampling.stop_texts(call.stop) else None
        response = await delivery.send(
            Completion(output, prompt_tokens, len(sampled.tokens), sampled.finish_reason == "length", stop_text)
        )
        reply = assistant_message(output.text, output.tool_uses, output.reasoning)
        question.session.record.record(question.history, question.prompt, sampled, reply, output.ill_formed)
        self._report(question, sampled, reply, output.ill_formed)
        return response

    async def _generate(self, question: _Question, attempts: int) -> tuple[Sampled, Reading]:
        session, call, prompt, params = question.session, question.call, question.prompt, question.params
        routing_key = None if session.sid == _DEFAULT_SESSION else session.sid
        async with _noting_failures(question):
            sampled = await sampling.sample(self.sglang_url, session.record, routing_key, prompt, params, attempts)
            tools, stops = call.tools if call.may_use_tools else None, params.get("stop", ())
            read = session.record.plain(prompt.tokens)
            return sampled, await asyncio.to_thread(self._format.read, read, sampled, tools, stops)

    def _report(self, question: _Question, sampled: Sampled, reply: Message, ill_formed: bool) -> None:
        if self.debug_callback:
            ids = question.session.record.plain(question.prompt.tokens).tolist(), sampled.tokens.tolist()
            versions = list(sampled.weight_versions)
            turn = TurnRecord(*ids, sampled.finish_reason, sampled.log_probs.tolist(), ill_formed, versions)
            try:
                self.debug_callback(question.session.sid, question.call.messages, question.call.tools, reply, turn)
            except Exception:
                logger.exception("debug_callback failed")

    async def _count_tokens(self, api: type[Exchange], request: web.Request) -> web.Response:
        """Of the prompt that the same call would get. Agents compact their history by it."""
        question = await self._read(*await self._admit(api, request))
        return web.json_response({"input_tokens": len(question.prompt.tokens)})

    async def _list_models(self, request: web.Request) -> web.Response:
        """With the fields of both vendors. The context is that of the key's session."""
        context = _context_of(self.manager.get(api_key(request)))
        created = datetime.fromtimestamp(self._started, UTC).isoformat()
        model = {"id": MODEL, "object": "model", "created": self._started, "owned_by": "slimecp"}
        model |= {"type": "model", "display_name": MODEL, "created_at": created}
        model |= {"max_model_len": context, "max_input_tokens": context}
        page = {"object": "list", "data": [model], "has_more": False, "first_id": MODEL, "last_id": MODEL}
        return web.json_response(page)


def _context_of(session: OpenSession | None) -> int | None:
    limits = session and session.max_context_tokens, http.policy.window and http.policy.window.tokens
    return min((limit for limit in limits if limit), default=None)


@contextlib.asynccontextmanager
async def _noting_failures(question: _Question) -> AsyncIterator[None]:
    """An agent that runs as a program gives up on an error, or on a restart that lasts, and is then scored."""
    try:
        yield
    except asyncio.CancelledError:
        if http.policy.engines_recovering():
            question.session.record.fail(question.history)
        raise
    except Exception as error:
        question.session.record.fail(question.history)
        if isinstance(error, Refusal):
            raise
        logger.exception("An engine's reply to an agent could not be read")
        raise Refusal(500, "api_error", "the reply could not be read; the job's log has the cause") from None


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except FarTooLong as error:
        raise Refusal(400, "invalid_request_error", str(error), _TOO_LONG) from None
    except Exception as error:  # the body may have any shape, and a template may raise anything
        raise Refusal(400, "invalid_request_error", f"{type(error).__name__}: {error}") from None


@web.middleware
async def _answer_refusals(request: web.Request, handler: Callable[..., Any]) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        return refusal.response()


async def _healthy(request: web.Request) -> web.Response:
    return web.json_response({"ok": True})
