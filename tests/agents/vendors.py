"""Both vendors' own clients behind one face, for tests that say the same to each."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

from slimecp.agents.adapters import AnthropicAdapter, OpenAIAdapter


@dataclass
class Said:
    """A message in neither API's form. `calls` are pairs of a name and arguments."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    ending: tuple = field(default=(), compare=False)  # the reason and the stop text
    usage: tuple = field(default=(), compare=False)


class OpenAI:
    adapter, stop_key = OpenAIAdapter, "stop"

    def __init__(self, url, key="s", retries=0):
        connections = openai.DefaultHttpxClient(trust_env=False, verify=False)  # certificates take long to load
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=connections, max_retries=retries)

    def ask(self, history, tools=None, stream=False, **body):
        functions = [{"type": "function", "function": {"name": k, "parameters": v}} for k, v in (tools or {}).items()]
        body = {"messages": list(map(self._message, history)), "tools": functions} | body
        options = {"model": "m", "messages": [], "extra_body": body}
        if stream:
            with self.client.chat.completions.stream(**options) as events:
                *_, last = (each.chunk.choices[0] for each in events if each.type == "chunk")
                completion = events.current_completion_snapshot
        else:
            completion = self.client.chat.completions.create(**options)
            last = completion.choices[0]
        (choice,), usage = completion.choices, completion.usage
        message = choice.message
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
        said = Said("assistant", message.content or "", getattr(message, "reasoning_content", ""), calls)
        said.ending = choice.finish_reason, last.matched_stop
        said.usage = usage.prompt_tokens, usage.completion_tokens
        return said

    @staticmethod
    def _message(said):
        functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in said.calls]
        calls = [{"id": "x", "type": "function", "function": each} for each in functions]
        optional = {"tool_calls": calls, "reasoning_content": said.reasoning}
        return {"role": said.role, "content": said.text or None} | {k: v for k, v in optional.items() if v}


class Responses(OpenAI):
    def ask(self, history, tools=None, stream=False, max_tokens=None, **body):
        functions = [{"type": "function", "name": k, "parameters": v} for k, v in (tools or {}).items()]
        items = [item for said in history for item in self._items(said)]
        body = {"input": items, "tools": functions, "max_output_tokens": max_tokens} | body
        options = {"model": "m", "input": "", "extra_body": body}
        if stream:
            with self.client.responses.stream(**options) as events:
                *_, last = events
            reply = last.response
        else:
            reply = self.client.responses.create(**options)
        reasoning = "".join(each.content[0].text for each in reply.output if each.type == "reasoning")
        calls = [(each.name, json.loads(each.arguments)) for each in reply.output if each.type == "function_call"]
        usage = reply.usage.input_tokens, reply.usage.output_tokens
        return Said("assistant", reply.output_text, reasoning, calls, (reply.status, reply.matched_stop), usage)

    @staticmethod
    def _items(said):
        if said.reasoning:
            yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": said.reasoning}]}
        if said.role == "tool":
            yield {"type": "function_call_output", "call_id": "x", "output": said.text}
        elif said.text or not said.calls:
            yield {"role": said.role, "content": said.text}
        for name, arguments in said.calls:
            yield {"type": "function_call", "call_id": "x", "name": name, "arguments": json.dumps(arguments)}


class Anthropic:
    adapter, stop_key = AnthropicAdapter, "stop_sequences"

    def __init__(self, url, key="s", retries=0):
        connections = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        self.client = anthropic.Anthropic(base_url=url, api_key=key, http_client=connections, max_retries=retries)

    def ask(self, history, tools=None, stream=False, **body):
        options = {"model": "m", "max_tokens": 4000, "messages": [], "extra_body": self.body(history, tools) | body}
        if stream:
            with self.client.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**options)
        text, reasoning = ("".join(getattr(each, kind, "") for each in reply.content) for kind in ("text", "thinking"))
        calls = [(each.name, each.input) for each in reply.content if each.type == "tool_use"]
        usage = reply.usage.input_tokens, reply.usage.output_tokens
        return Said("assistant", text, reasoning, calls, (reply.stop_reason, reply.stop_sequence), usage)

    @staticmethod
    def body(history, tools):
        system, messages = "", []
        for said in history:
            if said.role == "system":
                system = said.text
                continue
            blocks = [{"type": "thinking", "thinking": said.reasoning, "signature": ""}] if said.reasoning else []
            if said.role == "tool":
                blocks.append({"type": "tool_result", "tool_use_id": "x", "content": said.text})
            elif said.text:
                blocks.append({"type": "text", "text": said.text})
            blocks += [{"type": "tool_use", "id": "x", "name": name, "input": each} for name, each in said.calls]
            role = "assistant" if said.role == "assistant" else "user"
            if role == "user" and messages and messages[-1]["role"] == role:
                messages[-1]["content"] += blocks
            else:
                messages.append({"role": role, "content": blocks})
        schemas = [{"name": name, "input_schema": schema} for name, schema in (tools or {}).items()]
        return {"system": system, "messages": messages, "tools": schemas}


VENDORS = [OpenAI, Responses, Anthropic]
STATUS_ERRORS = openai.APIStatusError, anthropic.APIStatusError
