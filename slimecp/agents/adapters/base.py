"""Serves an agent's calls from SGLang, token in and token out, and records them by session."""

import abc
import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from aiohttp import web

from slimecp.agents.adapters.protocol import DEFAULT_SESSION, Call, Completion, Refusal
from slimecp.agents.experts import CallExperts
from slimecp.agents.parsing import ParsedModelOutput, parse_model_output
from slimecp.agents.trajectory import Message, TrajectoryManager, TurnRecord, sibling_of
from slimecp.data.tokenizer import Tokenizer
from slimecp.generation import http
from slimecp.graders.stop_tokens import without_end_marks
from slimecp.sample import Sample, SampleStatus

logger = logging.getLogger(__name__)

_MAX_BODY_BYTES = 64 * 2**20
_ABORT_SECONDS = 5.0
_SAMPLING = {
    "max_new_tokens": 4096,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
}


@dataclass
class _Session:
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_context_tokens: int = 0
    # Each with a future that any thread's event loop can wait for.
    running: dict[asyncio.Task[Any], concurrent.futures.Future[None]] = field(default_factory=dict)
    aborted: bool = False  # the engine aborted its latest call, so the agent's work is unfinished
    experts: list[CallExperts] = field(default_factory=list)  # of its recorded calls, under routing replay


class BaseAdapter(abc.ABC):
    route: ClassVar[str]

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
        self.tokenizer, self.sglang_url = tokenizer, sglang_url.rstrip("/")
        self.tool_parser, self.reasoning_parser = tool_parser, reasoning_parser
        self.max_turns_per_sid, self.debug_callback = max_turns_per_sid, debug_callback
        self.manager = TrajectoryManager(fork_threshold_tokens=fork_threshold_tokens)
        self.app = web.Application(client_max_size=_MAX_BODY_BYTES)
        self.app.add_routes([web.post(self.route, self._serve), web.get("/healthz", _ok), web.get("/v1/models", _ok)])
        self._sessions: dict[str, _Session] = {}
        self._closed: set[str] = set()
        self._lock = threading.Lock()  # the app usually has a thread of its own

    @abc.abstractmethod
    def session_id(self, request: web.Request, body: dict[str, Any]) -> str | None: ...

    @abc.abstractmethod
    def translate(self, body: dict[str, Any]) -> Call: ...

    @abc.abstractmethod
    def reply(self, completion: Completion) -> dict[str, Any]: ...

    @abc.abstractmethod
    def events(self, reply: dict[str, Any]) -> Iterable[str]:
        """The finished reply as a stream."""

    @abc.abstractmethod
    def recorded_message(self, output: ParsedModelOutput) -> Message:
        """What `history` will give once the agent sends the reply back."""

    def history(self, call: Call) -> list[Message]:
        return call.messages

    def open_session(
        self, sid: str, *, sampling_defaults: Mapping[str, Any] | None = None, max_context_tokens: int = 0
    ) -> None:
        with self._lock:
            if sid in self._sessions:
                raise ValueError(f"the session {sid!r} already exists")
            self._closed.discard(sid)
            self._sessions[sid] = _Session(dict(sampling_defaults or {}), max_context_tokens or 0)

    async def shutdown_session(self, sid: str, *, wait_timeout: float = 5.0) -> None:
        with self._lock:
            self._closed.add(sid)
            running = dict(self._sessions[sid].running) if sid in self._sessions else {}
        if not running:
            return
        ends = [asyncio.wrap_future(ended) for ended in running.values()]
        await asyncio.wait(ends, timeout=wait_timeout)
        for task, ended in running.items():
            if not ended.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
        await asyncio.wait(ends, timeout=2 * _ABORT_SECONDS)

    async def drop_session(self, sid: str, *, wait_timeout: float = 5.0) -> None:
        try:
            await self.shutdown_session(sid, wait_timeout=wait_timeout)
        finally:
            self._sessions.pop(sid, None)
            self.manager.drop_session(sid)

    async def finish_session(
        self,
        sid: str,
        *,
        base_sample: Sample,
        reward: Any = 0.0,
        extra_metadata: Mapping[str, Any] | None = None,
        wait_timeout: float = 5.0,
    ) -> list[Sample]:
        """A session that an abort cut short gives one aborted, unscored sample: its reward would be unfair."""
        await self.shutdown_session(sid, wait_timeout=wait_timeout)
        session = self._sessions.pop(sid, _Session())
        if session.aborted:
            self.manager.drop_session(sid)
            return [replace(sibling_of(base_sample), status=SampleStatus.ABORTED)]
        samples = self.manager.get_trajectory(
            sid,
            base_sample=base_sample,
            reward=reward,
            extra_metadata=extra_metadata,
            max_sample_tokens=session.max_context_tokens,
        )
        for sample in samples:
            sample.response = self.tokenizer.decode(sample.tokens[-sample.response_length :], skip_special_tokens=False)
        return samples

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        task, ended = asyncio.current_task(), concurrent.futures.Future[None]()
        assert task is not None
        ended.set_running_or_notify_cancel()  # so that a waiter who gives up does not cancel it
        try:
            with _as_bad_request():
                body = await request.json()
                sid, call = str(self.session_id(request, body) or DEFAULT_SESSION), self.translate(body)
            session = self._admit(sid, task, ended)
            try:
                return await self._answer(request, body, sid, session, call)
            finally:
                with self._lock:
                    del session.running[task]
                ended.set_result(None)
        except Refusal as refusal:
            return refusal.response

    def _admit(self, sid: str, task: asyncio.Task[Any], ended: concurrent.futures.Future[None]) -> _Session:
        with self._lock:
            if sid in self._closed:
                raise Refusal(503, "api_error", "the session is closed")
            session, cap = self._sessions.setdefault(sid, _Session()), self.max_turns_per_sid
            if cap is not None and self.manager.turn_count(sid) + len(session.running) >= cap:
                raise Refusal(429, "rate_limit_error", f"the session has used its {cap} turns")
            session.running[task] = ended
        return session

    async def _answer(
        self, request: web.Request, body: dict[str, Any], sid: str, session: _Session, call: Call
    ) -> web.StreamResponse:
        with _as_bad_request():
            prompt_ids = await asyncio.to_thread(self._render, call)
            params = _sampling_params(session, body, call, len(prompt_ids))
        turn = await self._generate(sid, session, prompt_ids, params)
        session.aborted = turn.finish_reason == "abort"
        if session.aborted:
            raise Refusal(503, "api_error", "the engine aborted the request")
        output = await asyncio.to_thread(self._parse, turn, call)
        turn = replace(turn, ill_formed=output.ill_formed)
        reply = self.reply(Completion(str(body.get("model") or "policy"), output, turn))
        if body.get("stream") or "text/event-stream" in request.headers.get("Accept", ""):
            response = web.Response(text="".join(self.events(reply)), content_type="text/event-stream")
        else:
            response = web.json_response(reply)
        with contextlib.suppress(ConnectionError):  # an agent that never saw the turn did not act on it
            await response.prepare(request)
            await response.write_eof()
            self._record(sid, call, self.recorded_message(output), turn)
            if turn.experts:
                session.experts.append(turn.experts)
        return response

    def _render(self, call: Call) -> list[int]:
        ids = self.tokenizer.apply_chat_template(
            call.messages, tools=call.tools, tokenize=True, add_generation_prompt=True
        )
        return list(ids["input_ids"] if isinstance(ids, Mapping) else ids)

    async def _generate(self, sid: str, session: _Session, prompt_ids: list[int], params: dict[str, Any]) -> TurnRecord:
        shape = http.policy.routing
        experts = CallExperts.inherited(prompt_ids, reversed(session.experts), shape) if shape else None
        if params["max_new_tokens"] <= 0:
            return TurnRecord(prompt_ids, [], "length", experts=experts)
        rid = uuid.uuid4().hex
        payload = {"rid": rid, "input_ids": prompt_ids, "sampling_params": params, "return_logprob": True}
        if experts:
            payload |= experts.request_fields
        headers = None if sid == DEFAULT_SESSION else {"X-SMG-Routing-Key": sid}
        try:  # one try, and those during an engine's restart: the agent's client has its own retries
            reply = await http.post(f"{self.sglang_url}/generate", payload, max_retries=1, headers=headers)
        except asyncio.CancelledError:
            await self._abort(rid)
            raise
        except http.RequestError as error:
            await self._abort(rid)
            logger.warning("An agent's call failed: %s", error)
            raise Refusal(502, "api_error", str(error)) from None
        meta_info, counted = reply["meta_info"], Sample()
        counted.update_from_meta_info(None, meta_info | {"routed_experts": None})
        scored = meta_info.get("output_token_logprobs") or []
        output_ids = [entry[1] for entry in scored]
        return TurnRecord(
            prompt_ids,
            output_ids,
            (meta_info.get("finish_reason") or {}).get("type", "stop"),
            [entry[0] for entry in scored],
            weight_versions=counted.weight_versions,
            experts=experts.with_reply(prompt_ids + output_ids, meta_info) if experts else None,
        )

    async def _abort(self, rid: str) -> None:
        with contextlib.suppress(Exception):  # the engine may be the one that is gone
            await http.request(f"{self.sglang_url}/abort_request", {"rid": rid}, _ABORT_SECONDS)

    def _parse(self, turn: TurnRecord, call: Call) -> ParsedModelOutput:
        text = self.tokenizer.decode(turn.output_ids, skip_special_tokens=False) if turn.output_ids else ""
        # The template ends the turn itself when the agent sends the text back.
        text = without_end_marks(text.removesuffix(getattr(self.tokenizer, "eos_token", None) or ""))
        return parse_model_output(
            text,
            tools_schema=call.tools,
            tool_parser_name=self.tool_parser,
            reasoning_parser_name=self.reasoning_parser,
        )

    def _record(self, sid: str, call: Call, message: Message, turn: TurnRecord) -> None:
        if self.debug_callback:
            try:
                self.debug_callback(sid, call.messages, call.tools, message, turn)
            except Exception:
                logger.exception("debug_callback failed")
        self.manager.record_turn(sid, turn=turn, prompt_messages=self.history(call), response_message=message)


def _sampling_params(session: _Session, body: dict[str, Any], call: Call, prompt_length: int) -> dict[str, Any]:
    asked = {key: body.get(key) for key in ("temperature", "top_p", "top_k")} | {"stop": call.stop or None}
    params: dict[str, Any] = _SAMPLING | {
        key: value for each in (session.sampling_defaults, asked) for key, value in each.items() if value is not None
    }
    room = session.max_context_tokens - prompt_length if session.max_context_tokens else None
    limits = [int(limit) for limit in (params["max_new_tokens"], call.max_tokens, room) if limit is not None]
    return params | {"max_new_tokens": min(limits)}


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except web.HTTPException:
        raise
    except Exception as error:  # the body may have any shape, and a template may raise anything
        raise Refusal(400, "invalid_request_error", f"{type(error).__name__}: {error}") from None


async def _ok(request: web.Request) -> web.Response:
    return web.json_response({"ok": True})
