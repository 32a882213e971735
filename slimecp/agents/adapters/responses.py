"""OpenAI's Responses API, without stored responses: each request holds the whole conversation."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

from slimecp.agents.adapters.protocol import Call, Completion, Exchange, Refusal, asked_sampling, event
from slimecp.agents.adapters.response_items import Item, Toolbox, messages_of

_STORED = "no response is stored, so send the whole conversation as `input`"
_NOT_SERVED = {
    "previous_response_id": _STORED,
    "conversation": _STORED,
    "prompt": "no prompt is stored, so send `instructions`",
    "background": "stream the call instead",
}
# For each kind of item: the field that a stream fills, and the name of its events.
_STREAMED = {
    "reasoning": ("content", "reasoning_text"),
    "message": ("content", "output_text"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class Responses(Exchange):
    route = "/v1/responses"

    def __init__(self, body: dict[str, Any]) -> None:
        super().__init__(body)
        self._id, self._created, self._numbers = uuid.uuid4().hex, int(time.time()), itertools.count()
        self._tools = Toolbox(body.get("tools") or [])

    def session_id(self) -> str | None:
        return (self.body.get("metadata") or {}).get("session_id") or self.body.get("user")

    def call(self) -> Call:
        body = self.body
        for name, advice in _NOT_SERVED.items():
            if body.get(name):
                raise ValueError(f"{name} is not served: {advice}")
        if ((body.get("text") or {}).get("format") or {}).get("type", "text") != "text":
            raise ValueError("text.format is not served: the trainer scores tokens as if they were sampled freely")
        return Call(
            messages=messages_of(body.get("instructions"), body["input"]),
            tools=self._tools.schemas or None,
            max_tokens=body.get("max_output_tokens"),
            stop=body.get("stop"),
            thinking=False if (body.get("reasoning") or {}).get("effort") == "none" else None,
            may_use_tools=body.get("tool_choice") != "none",
            sampling=asked_sampling(body),
            template_options=body.get("chat_template_kwargs"),
        )

    def reply(self, completion: Completion) -> dict[str, Any]:
        is_cut = completion.out_of_tokens and not completion.output.tool_uses
        status = "incomplete" if is_cut else "completed"
        items = [
            {"id": f"item_{self._id}_{position}", "status": status, **item}
            for position, item in enumerate(self._items(completion))
        ]
        return self._response(status) | {
            "output": items,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "matched_stop": completion.stop_text,
            "usage": _usage(completion),
        }

    def opening(self, prompt_tokens: int) -> str:
        return self._event("created", response=self._response("in_progress")) + self.ping()

    def ping(self) -> str:
        """An event, since a comment does not reset Codex's idle timer."""
        return self._event("in_progress", response=self._response("in_progress"))

    def events(self, completion: Completion) -> Iterator[str]:
        response = self.reply(completion)
        for index, item in enumerate(response["output"]):
            yield from self._item_events(index, item)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> str:
        """Codex reads the response's error, and OpenAI's client raises for the event's own."""
        error = refusal.body["error"]
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error["message"]}}
        return self._event("failed", response=failed, error=error)

    def _items(self, completion: Completion) -> Iterator[Item]:
        output = completion.output
        if output.reasoning:
            thought = {"type": "reasoning_text", "text": output.reasoning}
            yield {"type": "reasoning", "summary": [], "content": [thought]}
        if output.text or not output.tool_uses:
            text = {"type": "output_text", "text": output.text, "annotations": []}
            yield {"type": "message", "role": "assistant", "content": [text]}
        yield from (self._tools.item(use, self._id, position) for position, use in enumerate(output.tool_uses))

    def _item_events(self, index: int, item: Item) -> Iterator[str]:
        key, name = _STREAMED[item["type"]]
        begun = item | {"status": "in_progress", key: [] if key == "content" else ""}
        place = {"output_index": index, "item_id": item["id"]}
        yield self._event("output_item.added", output_index=index, item=begun)
        if key == "content":
            (part,), place = item[key], place | {"content_index": 0}
            yield self._event("content_part.added", **place, part=part | {"text": ""})
            yield self._event(f"{name}.delta", **place, delta=part["text"], logprobs=[])
            yield self._event(f"{name}.done", **place, text=part["text"], logprobs=[])
            yield self._event("content_part.done", **place, part=part)
        else:
            yield self._event(f"{name}.delta", **place, delta=item[key])
            yield self._event(f"{name}.done", **place, name=item["name"], **{key: item[key]})
        yield self._event("output_item.done", output_index=index, item=item)

    def _response(self, status: str) -> dict[str, Any]:
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "model": self.model}
        tools = {"tools": self.body.get("tools") or [], "tool_choice": self.body.get("tool_choice") or "auto"}
        return {**head, **tools, "parallel_tool_calls": True, "store": False, "status": status, "output": []}

    def _event(self, kind: str, /, **fields: Any) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _usage(completion: Completion) -> dict[str, Any]:
    """Clients require the details, which are not counted."""
    counts = {"input_tokens": completion.prompt_tokens, "output_tokens": completion.output_tokens}
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {**counts, **details, "total_tokens": sum(counts.values())}
