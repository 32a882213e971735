"""Agents send images on each vendor's API."""

import asyncio

import httpx
import numpy as np
import pytest

from harness.agents import END, served
from harness.image_task import noise, pixels_in, uri_of
from harness.scripted_engine import Reply
from slimecp.agents.adapters import AnthropicAdapter, OpenAIAdapter
from slimecp.images.format import PAD, PLACEHOLDER
from slimecp.sample import Sample


def anthropic_image(uri):
    media_type, _, data = uri.removeprefix("data:").partition(";base64,")
    source = {"type": "base64", "media_type": media_type, "data": data} if data else {"type": "url", "url": uri}
    return {"type": "image", "source": source}


APIS = {
    "chat/completions": (OpenAIAdapter, "messages", "text", lambda u: {"type": "image_url", "image_url": {"url": u}}),
    "responses": (OpenAIAdapter, "input", "input_text", lambda uri: {"type": "input_image", "image_url": uri}),
    "messages": (AnthropicAdapter, "messages", "text", anthropic_image),
}
ANSWER = {"role": "assistant", "content": "ok"}


class Agent:
    def __init__(self, route, adapter, client):
        self.route, self.adapter, self.client = route, adapter, client
        _, self.key, self.text_type, self.image = APIS[route]

    def shows(self, uri, text="q"):
        return {"role": "user", "content": [self.image(uri), {"type": self.text_type, "text": text}]}

    def ask(self, *messages):
        return self.client.post(f"/v1/{self.route}", json={self.key: messages, "max_tokens": 9})

    def finish(self):
        return asyncio.run(self.adapter.finish_session("s", base_sample=Sample(index=0), reward=1))


@pytest.fixture(params=APIS)
def agent(request, seeing):
    seeing.rollouts = seeing.open()
    seeing.engine.script = lambda prompt, request: Reply("ok" + END)
    adapter = APIS[request.param][0](tokenizer=seeing.tokenizer, sglang_url=seeing.engine.url)
    adapter.open_session("s", max_context_tokens=200)
    with served(adapter) as url, httpx.Client(base_url=url, headers={"X-Api-Key": "s"}, trust_env=False) as client:
        yield Agent(request.param, adapter, client)


def test_turns_with_images_are_one_sample_and_equal_tokens_over_other_images_another(seeing, agent):
    first, second, other = (agent.shows(uri_of(noise(seed))) for seed in range(3))
    for messages in ([first], [first, ANSWER, second], [other, ANSWER, second]):
        agent.ask(*messages).raise_for_status()
    turn = f"<|im_start|>user\n{PLACEHOLDER}q{END}\n<|im_start|>assistant\n"
    assert seeing.tokenizer.decode(seeing.engine.requests[1]["input_ids"]) == f"{turn}ok{END}\n{turn}"
    assert np.array_equal([*map(pixels_in, seeing.engine.requests[2]["image_data"])], [noise(2), noise(1)])

    samples = agent.finish()
    assert samples[0].tokens == samples[1].tokens
    assert [sum(sample.loss_mask) for sample in samples] == [6, 3]
    sequences = seeing.rollouts.to_sequences(samples)
    for sequence, seeds in zip(sequences, [(0, 1), (2, 1)], strict=True):
        assert np.array_equal([span.image.pixels for span in sequence.image_spans], [*map(noise, seeds)])


def test_what_cannot_be_served_reaches_no_engine(seeing, agent):
    refused = {
        "no address is fetched": agent.shows(f"{seeing.engine.url}/raw"),
        "an image is damaged": agent.shows(uri_of(noise(0))[:-4000]),
        "prompt is too long": agent.shows(uri_of(noise(0, 512, 512))),
        "audio is not supported": {"role": "user", "content": [{"type": "input_audio"}]},
    }
    for message, asked in refused.items():
        reply = agent.ask(asked)
        assert (reply.status_code, message in reply.text) == (400, True)
    assert agent.ask(agent.shows(uri_of(noise(0)), text=PAD)).is_success
    assert not seeing.engine.requests


@pytest.mark.parametrize("agent", ["messages"], indirect=True)
def test_a_tools_result_may_be_a_screenshot(seeing, agent):
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {"content": [{"type": "image"}]}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [anthropic_image(uri_of(noise(5)))]}
    said = [("user", "q"), ("assistant", [call]), ("user", [result])]
    agent.ask(*({"role": role, "content": content} for role, content in said)).raise_for_status()
    (request,) = seeing.engine.requests
    assert f"tool\n{PLACEHOLDER}{END}" in seeing.tokenizer.decode(request["input_ids"])
    assert np.array_equal(pixels_in(*request["image_data"]), noise(5))
