"""Requests stay within the tokens that the engines hold."""

import pytest

from harness.scripted_engine import Reply
from slimecp.errors import UsageError


def test_the_budget_is_cut_to_the_window(job, caplog):
    job.engine.window, job.engine.script = 12, lambda prompt, request: Reply("x" * 100)
    result = job.open().generate(0)
    assert {(len(sample.tokens), sample.status.value) for sample in result.samples} == {(12, "truncated")}
    assert caplog.text.count("engines' 12 tokens") == 1


def test_a_plugins_own_requests_are_cut_too(job):
    job.write_plugin("""
        from slime.utils.http_utils import post
        async def generate(args, sample, params):
            url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
            await post(url, {"text": "q0", "sampling_params": params | {"min_new_tokens": 30}})
            await post(url, {"input_ids": [1] * 20, "sampling_params": {"max_new_tokens": 0}})
            full = await post(url, {"input_ids": [1] * 12, "sampling_params": params})
            sample.tokens, sample.reward = [1], 0
            sample.update_from_meta_info(args, full["meta_info"])
            return sample
    """)
    job.engine.window = 12
    flags = "--custom-generate-function-path plugin.generate --rollout-batch-size 1 --n-samples-per-prompt 1"
    (sample,) = job.open(flags).generate(0).samples
    text, scoring = (request["sampling_params"] for request in job.engine.requests)
    assert text["max_new_tokens"] == text["min_new_tokens"] == 12 - len(job.tokenizer.encode("q0"))
    assert (scoring["max_new_tokens"], sample.status.value) == (0, "truncated")


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--prompt-data long.jsonl", "--rollout-max-prompt-len"),
        ("--eval-interval 1 --eval-prompt-data set long.jsonl", "--eval-max-prompt-len"),
    ],
)
def test_a_prompt_that_fills_the_window_is_found_at_start(job, flags, limit):
    job.write_rows("long.jsonl", [{"input": text, "label": "1"} for text in ("q", "q", "word " * 40)])
    job.engine.window = 12
    with pytest.raises(UsageError, match=f"row 3: .*{limit} 11 drops"):
        job.open(flags)
    assert len(job.open(f"{flags} {limit} 11").generate(0).samples) == 4
