"""The engine's routed experts on their way from its replies to a training sequence."""

import base64
from argparse import Namespace

import numpy as np
import pytest

from harness.scripted_engine import Reply
from slimecp.batch import ROUTED_EXPERTS
from slimecp.errors import JobError, UsageError
from slimecp.sample import Sample

ARGS = Namespace(num_layers=3, moe_router_topk=2, num_experts=512)


def reply(rows, value, **more):
    ids = np.full((rows, ARGS.num_layers, ARGS.moe_router_topk), value, np.int32)
    return {"routed_experts": base64.b64encode(ids).decode(), "completion_tokens": 1, **more}


def turn(sample, meta_info):
    sample.append_response_tokens(ARGS, tokens=[1], log_probs=[0.0], meta_info=meta_info)
    return sample.rollout_routed_experts[:, 0, 0].tolist()


def test_a_token_keeps_its_rows_unless_the_tokens_were_rewritten():
    sample = Sample(tokens=[5, 6])
    assert turn(sample, reply(2, 7)) == [7, 7]
    sample.append_response_tokens(tokens=[2], trainable=False)
    assert turn(sample, reply(2, 300, routed_experts_start_len=2)) == [7, 7, 300, 300]
    assert turn(sample, reply(5, 9)) == [7, 7, 300, 300, 9]
    assert turn(sample, reply(0, 0, finish_reason={"type": "abort"})) == [7, 7, 300, 300, 9]
    sample.tokens[0] = 4
    assert turn(sample, reply(7, 8)) == [8] * 7
    assert sample.rollout_routed_experts.dtype == np.int16
    with pytest.raises(ValueError, match="has 6 ids, but tokens 0 to 8 need 8 x 3 layers x 2 experts"):
        turn(sample, reply(1, 9))


@pytest.fixture
def replaying(job, checkpoint):
    flags = f"--hf-checkpoint {checkpoint('qwen3_5_moe')} --use-rollout-routing-replay"
    return lambda more="": job.open(f"{flags} --n-samples-per-prompt 1 --rollout-batch-size 1 {more}")


def test_a_partial_sample_keeps_its_rows_through_a_resume_and_a_dump(job, replaying):
    flags = "--partial-rollout --over-sampling-batch-size 2 --save run --load run --dump-details dumps"
    job.engine.script = lambda prompt, request: Reply("abc", hang=prompt == "q1", delay=0.1, expert=3)
    rollouts = replaying(flags)
    rollouts.generate(0)
    rollouts.save(0)
    job.engine.script = lambda prompt, request: Reply("de", hang=prompt != "q1abc", expert=5)
    rollouts = replaying(flags)
    rollouts.load(0)
    assert rollouts._source.buffer[0][0].rollout_routed_experts.dtype == np.uint8
    (sequence,) = rollouts.to_sequences(rollouts.generate(1).samples)
    assert sequence.column(ROUTED_EXPERTS)[:, 0].tolist() == [[3, 4]] * 4 + [[5, 6]] * 2 + [[0, 1]]
    rollouts = replaying("--load run --load-debug-rollout-data dumps/rollout_data/{rollout_id}.pt")
    (replayed,) = rollouts.to_sequences(rollouts.generate(1).samples)
    assert np.array_equal(replayed.column(ROUTED_EXPERTS), sequence.column(ROUTED_EXPERTS))


def test_tokens_that_an_abort_returns_without_their_experts_are_sampled_again(job, replaying):
    def script(prompt, request):
        if prompt == "q1":  # SGLang has no rows for a request that it retracted
            del request["return_routed_experts"]
        return Reply("abc", hang=prompt == "q1", delay=0.1)

    job.engine.script = script
    rollouts = replaying("--partial-rollout --over-sampling-batch-size 2")
    rollouts.generate(0)
    job.engine.script = lambda prompt, request: Reply("de", hang=not prompt.startswith("q1"))
    assert [sample.response for sample in rollouts.generate(1).samples] == ["de"]


def test_tool_output_at_the_end_needs_no_rows_and_evaluation_asks_for_none(job, replaying):
    job.write_plugin("""
        def observe(args, sample, **_):
            sample.append_response_tokens(tokens=[1, 2], trainable=False)
    """)
    rollouts = replaying(
        "--rollout-sample-hook-path plugin.observe --eval-interval 1 --eval-prompt-data a prompts.jsonl"
    )
    (sequence,) = rollouts.to_sequences(rollouts.generate(0).samples)
    assert sequence.column(ROUTED_EXPERTS)[:, 0, 0].tolist() == [1, 1, 1, 0, 2, 4]
    rollouts.evaluate(0)
    assert "return_routed_experts" not in job.engine.requests[-1]


def test_a_generator_that_brings_no_experts_is_named(replaying):
    with pytest.raises(JobError, match=r"plugins\.scripted failed on sample 0 .* must carry return_routed_experts"):
        replaying("--custom-generate-function-path harness.plugins.scripted").generate(0)


def test_a_model_without_experts_is_refused(job):
    with pytest.raises(UsageError, match="need a model with experts"):
        job.open("--use-routing-replay")
