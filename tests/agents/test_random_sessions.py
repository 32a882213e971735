"""Seeded random agents, through the vendors' clients: every token shown is trained once, after its own prompt."""

import asyncio
import itertools
import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.agents import END, JSON_TEMPLATE, XML_TEMPLATE, agent_tokenizer, served
from harness.scripted_engine import Reply, ScriptedEngine
from slimecp.sample import Sample
from tests.agents.vendors import VENDORS, Said

RELEASED = Path(__file__).parents[3] / "shared" / "cases" / "files"
# The template, whether its calls are XML, and what it puts between text and a call.
STYLES = {
    "xml": (XML_TEMPLATE, True, "\n"),
    "json": (JSON_TEMPLATE, False, "\n"),
    "qwen3.5": (RELEASED / "qwen3_5_think.jinja", True, "\n\n"),
    "qwen3": (RELEASED / "qwen3.jinja", False, "\n"),
}
SESSIONS = 8
WORDS = ["the", "file", "naïve", "日本", "a<b", '"quoted"', "x\ny", "🙂", "7"]
VALUES = {
    "string": ["007", "null", "true", "  indented\n\tlines\n", "", '{"a": 1}', "</think>", "é🙂"],
    "integer": [0, -3, 2**70 + 1],
    "number": [2.5, 1.0, 3, -1e-07, 2**53 + 1],
    "boolean": [True, False],
    "null": [None],
    "array": [[], [1, "two", None, [False]]],
    "object": [{}, {"b": {"c": [1.5]}, "a": "x"}],
}
SCHEMA = {"type": "object", "properties": {kind: {"type": kind} for kind in VALUES}}
TOOLS = {"read": SCHEMA, "write": SCHEMA}


class Agent:
    """A `faithful` one has a model that writes as the template does, and sends back just what it got."""

    def __init__(self, seed, vendor, engine, tokenizer, style, faithful):
        self.draw, self.vendor, self.engine, self.tokenizer = random.Random(seed), vendor, engine, tokenizer
        (_, self.xml, self.gap), self.faithful = style, faithful
        self.keeps_reasoning = faithful or self.draw.random() < 0.5
        self.shown = []

    def tool_loop(self, history, turns):
        for _ in range(turns):
            history = self.step(history, calls=self.draw.randint(1, 3))
        return self.step(history, calls=0)

    def roam(self, history, steps):
        for _ in range(steps):
            match self.draw.choice(["tools", "tools", "chat", "retry", "sub-agent", "edit", "rewind", "cut"]):
                case "tools":
                    history = self.step(history, calls=self.draw.randint(1, 3))
                case "chat":
                    history = [*self.step(history, calls=0), Said("user", self.words())]
                case "retry":
                    self.step(history, calls=self.draw.randint(0, 2))
                case "sub-agent":
                    self.tool_loop([Said("system", "You help."), Said("user", self.words())], turns=1)
                case "edit":
                    at = self.draw.randrange(len(history))
                    history = [*history[:at], replace(history[at], text="edited"), *history[at + 1 :]]
                case "rewind":
                    places = [at for at, said in enumerate(history) if said.role == "assistant"]
                    history = history[: self.draw.choice(places)] if places else history
                case "cut":
                    self.step(history, calls=1, max_tokens=self.draw.randint(1, 40))

    def step(self, history, calls, **body):
        meant = Said("assistant", self.words() if not calls or self.draw.random() < 0.6 else "", self.words())
        meant.calls = [(self.draw.choice(list(TOOLS)), self.arguments()) for _ in range(calls)]
        written = self.written(meant)
        self.engine.script = lambda prompt, request: Reply(written)
        got = self.vendor.ask(history, TOOLS, stream=self.draw.random() < 0.5, **body)
        prompt = self.engine.requests[-1]["input_ids"]
        self.shown.append((prompt, self.engine.tokenizer.encode(written)[: body.get("max_tokens")]))
        assert got.usage == tuple(map(len, self.shown[-1]))
        if not body:
            assert (got, json.dumps(got.calls)) == (meant, json.dumps(meant.calls))  # in Python, 1 == 1.0 == True
        if self.faithful:
            assert self.tokenizer.decode(prompt) == self.rendered(history)
        return [*history, self.echo(got), *(Said("tool", self.words()) for _ in got.calls)]

    def echo(self, said):
        if self.faithful:
            return said
        as_javascript = {"parse_float": lambda text: int(float(text)) if float(text).is_integer() else float(text)}
        calls = json.loads(json.dumps(said.calls, sort_keys=True), **as_javascript)
        return Said("assistant", said.text + "\n", said.reasoning * self.keeps_reasoning, calls)

    def words(self):
        return " ".join(self.draw.choices(WORDS, k=self.draw.randint(1, 5)))

    def arguments(self):
        kinds = self.draw.sample(list(VALUES), self.draw.randint(0, 4))
        return {kind: self.draw.choice(VALUES[kind]) for kind in kinds}

    def written(self, said):
        calls = "\n".join(f"<tool_call>\n{self.written_call(*call)}\n</tool_call>" for call in said.calls)
        slack = "" if self.faithful else self.draw.choice(["", " ", "\n\n"])
        body = (self.gap + slack).join(part for part in (said.text, calls) if part)
        return f"{'' if self.xml else '<think>\n'}{said.reasoning}{slack}\n</think>\n\n{body}{END}"

    def written_call(self, name, arguments):
        compact = {} if self.faithful else {"separators": (",", ":")}
        if not self.xml:
            return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=not self.faithful, **compact)
        fields = ""
        for key, value in arguments.items():
            as_python = isinstance(value, str) or (self.faithful and not isinstance(value, list | dict))
            fields += f"<parameter={key}>\n{value if as_python else json.dumps(value, **compact)}\n</parameter>\n"
        return f"<function={name}>\n{fields}</function>"

    def rendered(self, history):
        """What a server that keeps no tokens would prompt with."""
        messages = [
            {"role": said.role, "content": said.text, "reasoning_content": said.reasoning}
            | {"tool_calls": [{"function": {"name": name, "arguments": each}} for name, each in said.calls]}
            for said in history
        ]
        functions = [{"name": name, "description": "", "parameters": each} for name, each in TOOLS.items()]
        tools = [{"type": "function", "function": each} for each in functions]
        return self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)


def trained_replies(samples):
    """Each run of trained tokens, with all that precedes it."""
    for sample in samples:
        assert sample.rollout_log_probs == [-0.5 * trained for trained in sample.loss_mask]
        at = len(sample.tokens) - sample.response_length
        for trained, run in itertools.groupby(sample.loss_mask):
            stop = at + len(list(run))
            if trained:
                yield sample.tokens[:at], sample.tokens[at:stop]
            at = stop


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("style", STYLES)
def test_every_token_shown_is_trained_once_after_its_own_prompt(style, vendor):
    template = STYLES[style][0]
    if isinstance(template, Path):
        if not template.exists():
            pytest.skip(f"{template} is not here")
        template = template.read_text()
    # The model spells out words that the tokenizer has, so text that is tokenised again gives other tokens.
    tokenizer, spelling = agent_tokenizer(template, ["the", "file", "\n\n"]), agent_tokenizer(template)
    engine = ScriptedEngine(SimpleNamespace(encode=spelling.encode, decode=tokenizer.decode))
    adapter = vendor.adapter(tokenizer=tokenizer, sglang_url=engine.url)
    try:
        with served(adapter) as url:
            for number in range(SESSIONS):
                sid, only_loops = f"{style} {vendor.__name__} {number}", number < 3
                adapter.open_session(sid)
                agent = Agent(sid, vendor(url, sid), engine, tokenizer, STYLES[style], faithful=number % 2 == 1)
                start = [Said("system", "Be brief."), Said("user", "Mend the build.")][agent.draw.randint(0, 1) :]
                agent.tool_loop(start, turns=4) if only_loops else agent.roam(start, steps=12)
                samples = asyncio.run(adapter.finish_session(sid, base_sample=Sample(index=number), reward=1))
                assert sorted(trained_replies(samples)) == sorted(agent.shown), sid
                assert len(samples) == 1 or not only_loops, sid
                assert sum(each.sampled_token_count for each in samples) == sum(len(each) for _, each in agent.shown)
                assert sum(each.sampled_turns for each in samples) == len(agent.shown)
    finally:
        engine.close()
