"""slime's helpers, imported as plugins import them."""

import asyncio
import importlib
import json
import pkgutil
import re
import socket
import sys
import types
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from harness.scripted_engine import Reply
from slimecp.hooks.imports import load_function
from slimecp.sample import Sample

ROOT = Path(__file__).parents[2]


@pytest.fixture
def slime(job):
    return lambda path: load_function(f"slime.{path}")


def test_every_module_imports_and_the_manual_lists_every_name(slime):
    slime("utils.types.Sample")
    manual = set(re.findall(r"\w+", (ROOT / "docs" / "library.md").read_text()))
    for module in pkgutil.walk_packages(sys.modules["slime"].__path__, "slime."):
        assert set(getattr(importlib.import_module(module.name), "__all__", ())) <= manual, module.name


def test_a_rollout_function_built_from_the_parts(job):
    job.write_plugin("""
        from slime.rollout.filter_hub.base_types import *
        from slime.rollout.sglang_rollout import GenerateState, abort
        from slime.utils.async_utils import get_async_loop

        async def fill(args, source):
            state, gatherer = GenerateState(args), MetricGatherer()
            state.submit_generate_tasks(source.get_samples(3))
            calls.append(state.remaining_batch_size)
            kept = []
            while len(state.pendings) > 1:
                done, state.pendings = await asyncio.wait(state.pendings, return_when=asyncio.FIRST_COMPLETED)
                for group in (task.result() for task in done):
                    verdict = call_dynamic_filter(lambda args, group: group[0].reward, args, group)
                    if should_drop_dynamic_filter_output(verdict, remaining_batch_size=3, target_data_size=1):
                        gatherer.on_dynamic_filter_drop("wrong")
                    else:
                        kept.append(group)
            calls.extend([await abort(args, 4), gatherer.collect()])
            state.reset()
            calls.append((state.pendings, state.remaining_batch_size, state.aborted))
            return kept

        def rollout(args, rollout_id, source, evaluation=False):
            return get_async_loop().run(fill(args, source))
    """)
    replies = {"q0": Reply(r"\boxed{1}", delay=0.2), "q1": Reply("no", delay=0.2), "q2": Reply("half", hang=True)}
    job.engine.script = lambda prompt, request: replies[prompt]
    samples = (
        job.open("--rollout-function-path plugin.rollout --partial-rollout --rollout-batch-size 1").generate(0).samples
    )
    submitted, (leftover,), metrics, after = job.calls
    assert ([each.prompt for each in samples], submitted, after) == (["q0", "q0"], 3, (set(), 0, False))
    assert metrics == {"rollout/dynamic_filter/drop_wrong": 1}
    assert {(each.response, each.metadata["start_rollout_id"]) for each in leftover} == {("half", 4)}


def test_the_asynchronous_forms_of_rollout_and_evaluation(job, slime):
    job.open("--eval-interval 1 --eval-prompt-data a prompts.jsonl@[:3]")
    run, state = slime("utils.async_utils.run"), slime("rollout.sglang_rollout.GenerateState")(None)
    args, source = state.args, slime("rollout.data_source.RolloutDataSource")(state.args)
    output, leftover = run(slime("rollout.sglang_rollout.generate_rollout_async")(args, 0, source.get_samples))
    assert ([group[0].prompt for group in output.samples], leftover) == (["q0", "q1"], [])
    whole, _ = run(slime("rollout.sglang_rollout.eval_rollout")(args, 0))
    single = run(slime("rollout.sglang_rollout.eval_rollout_single_dataset")(args, 0, args.eval_datasets[0]))
    assert whole.data["a"]["rewards"] == single["a"]["rewards"] == [0] * 3
    args.sglang_dp_size = 2
    with state.dp_rank_context() as first, state.dp_rank_context() as second:
        assert {first, second} == {0, 1}
    wrapped = slime("rollout.base_types.call_rollout_fn")(lambda evaluation: {"a": evaluation}, evaluation=True)
    assert wrapped.data == {"a": True}


def test_a_streamed_sample_equals_a_plain_one_and_an_abort_keeps_its_latest_chunk(job):
    job.engine.script = lambda prompt, request: (
        Reply("half", hang=True) if prompt == "q0" else Reply("whole", delay=0.2)
    )
    flags = "--custom-generate-function-path slime.rollout.sglang_streaming_rollout.generate_streaming"
    rollouts = job.open(f"{flags} --partial-rollout --rollout-batch-size 1 --over-sampling-batch-size 2")
    assert {(each.response, *each.rollout_log_probs) for each in rollouts.generate(0).samples} == {
        ("whole", *[-0.5] * 5)
    }
    job.engine.script = lambda prompt, request: Reply("+rest") if prompt == "q0half" else Reply(hang=True)
    assert {each.response for each in rollouts.generate(1).samples} == {"half+rest"}
    assert all(request["stream"] for request in job.engine.requests)


def test_sample_hooks_run_over_any_nesting(job, slime):
    job.write_plugin("""
        async def first(args, sample, *, evaluation): sample.metadata["evaluation"] = evaluation
        def second(args, sample): return Sample(label=sample.metadata)
    """)
    args = Namespace(rollout_sample_hook_path=["plugin.first", "plugin.second"])
    apply = slime("rollout.sample_hooks.apply_rollout_sample_hooks")
    expected = Sample(label={"evaluation": True})
    assert asyncio.run(apply(args, [Sample(), [Sample()]], evaluation=True)) == [expected, [expected]]


def test_forged_rollouts_replay_a_dump(job, slime):
    job.open("--save-debug-rollout-data dumps/{rollout_id}.pt").generate(0)
    replay, args = (
        slime("rollout.forge_load.generate_rollout"),
        Namespace(load_forge_rollout_data="dumps/{rollout_id}.pt"),
    )
    assert [each.prompt for each in replay(args, 5, None).samples] == ["q0", "q0", "q1", "q1"]
    assert replay(args, 5, None, evaluation=True).data == {}
    Path("dumps/0.pt").rename("dumps/eval_5.pt")
    assert replay(args, 5, None, evaluation=True).data["forge_eval"]["rewards"] == [0] * 4


@pytest.mark.parametrize(
    ("path", "arguments", "expected"),
    [
        ("rollout.rm_hub.get_deepscaler_rule_based_reward", [r"</think>\boxed{2}", 2], 1),
        ("rollout.rm_hub.f1.f1_score", ["red fox", "The red, quick old fox"], (2 / 3, 1, 0.5)),
        ("rollout.rm_hub.f1.normalize_answer", ["The  Fox!"], "fox"),
        ("rollout.rm_hub.gpqa.compute_gpqa_reward", ["Answer: B", "B"], 1),
        ("rollout.rm_hub.math_utils.grade_answer_mathd", [r"x=\dfrac12", "0.5"], True),
        ("rollout.rm_hub.math_utils.grade_answer_mathd", ["2/4", "1/2"], False),
        ("rollout.rm_hub.math_utils.grade_answer_sympy", ["2/4", "1/2"], True),
        ("rollout.rm_hub.math_utils.mathd_normalize_answer", [r"3/4 \text{ cups}"], r"\frac{3}{4}"),
        ("rollout.rm_hub.math_utils.last_boxed_only_string", [r"\boxed{1} \boxed{2^{3}}."], r"\boxed{2^{3}}"),
        ("rollout.rm_hub.math_utils.remove_boxed", ["2"], None),
        ("rollout.rm_hub.math_dapo_utils.remove_boxed", [r"\boxed{2}"], "2"),
        ("rollout.rm_hub.math_dapo_utils.normalize_final_answer", ["x = $1,200$ dollars"], "1200"),
        ("rollout.rm_hub.math_dapo_utils.verify", ["Answer: 3", "3"], (True, "3")),
        ("rollout.rm_hub.math_dapo_utils.is_correct_strict_box", [r"\boxed{4}", "3"], (-1, "4")),
        ("utils.http_utils.get_rollout_num_engines", [Namespace(rollout_num_gpus=8, rollout_num_gpus_per_engine=2)], 4),
        ("utils.http_utils.get_rollout_num_engines", [Namespace(rollout_num_gpus=None)], 0),
        ("utils.misc.group_by", [["a", "bc", "d"], len], {1: ["a", "d"], 2: ["bc"]}),
        ("observability.metric_utils.compute_pass_rate", [[1, 0, 0, 0], 2], {"pass@1": 0.25, "pass@2": 0.5}),
        ("observability.metric_utils.compute_statistics", [[1, 2, 6]], {"mean": 3, "median": 2, "max": 6, "min": 1}),
        ("observability.metric_utils.has_repetition", ["ab" * 6000], True),
        ("observability.metric_utils.dict_add_prefix", [{"a": 1}, "x/"], {"x/a": 1}),
    ],
)
def test_plain_functions(path, arguments, expected):
    assert load_function(f"slime.{path}")(*arguments) == expected


def test_ifbench_is_asked_for_its_strict_verdict(job, monkeypatch):
    def strict(example, responses):
        is_as_given = (example.instruction_id_list, example.kwargs) == (["count"], [{"n": 2}])
        return types.SimpleNamespace(follow_all_instructions=is_as_given and responses == {"p": "ok"})

    checkers = types.SimpleNamespace(InputExample=types.SimpleNamespace, test_instruction_following_strict=strict)
    monkeypatch.setitem(sys.modules, "evaluation_lib", checkers)
    metadata = {"instruction_id_list": ["count"], "kwargs": [{"n": 2, "m": None}], "prompt_text": "p"}
    job.write_rows("prompts.jsonl", [{"input": "q", "label": "", "metadata": metadata}])
    assert {sample.reward for sample in job.open("--rm-type ifbench").generate(0).samples} == {1}


def test_a_port_in_use_is_passed_over(slime):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert not slime("utils.http_utils.is_port_available")(port)
        assert slime("utils.misc.get_free_port")(port - 1, consecutive=2) > port


def test_data_files_and_masks(job, slime):
    Path("a.csv").write_text("text;more\nhi;1\n")
    assert list(slime("utils.data.read_file")("a.csv")) == [{"text": "hi", "more": "1"}]
    dataset = slime("utils.data.Dataset")("prompts.jsonl", job.tokenizer, None, 9, prompt_key="input", seed=1)
    dataset.shuffle(2)
    served = job.open("--rollout-shuffle --rollout-seed 3 --rollout-batch-size 10 --n-samples-per-prompt 1").generate(0)
    assert [each.prompt for each in dataset] == [each.prompt for each in served.samples]
    masker = slime("utils.mask_utils.MultiTurnLossMaskGenerator")(job.tokenizer)
    tokens, mask = masker.get_loss_mask([{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}])
    assert job.tokenizer.decode([token for token, kept in zip(tokens, mask, strict=True) if kept]) == "a<|im_end|>\n"
    assert masker.get_response_lengths([mask, [0]]) == [3, 0]


def test_traces_are_plain_data_on_the_sample(slime):
    @slime("observability.trace_utils.trace_function")("outer")
    async def generate(args, sample):
        with slime("observability.trace_utils.trace_span")(sample, "inner", attrs={"a": 1}) as span:
            span.update(
                slime("observability.trace_utils.build_sglang_meta_trace_attrs")({"prompt_tokens": 2, "id": "x"})
            )
            slime("observability.trace_utils.trace_event")([sample], "point")

    asyncio.run(generate(None, sample := Sample()))
    events = json.loads(json.dumps(sample.to_dict()))["trace"]["events"]
    assert [event["name"] for event in events] == ["point", "inner", "outer"]
    assert events[1]["attrs"] == {"a": 1, "prompt_tokens": 2}
    assert events[2]["duration"] >= events[1]["duration"] > 0


def test_the_tensorboard_adapter_writes_scalars(slime):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    adapter = slime("observability.tensorboard_utils._TensorboardAdapter")(
        Namespace(tb_project_name="p", tb_experiment_name="e")
    )
    adapter.log({"mine": 0.5}, 3)
    adapter.finish()
    (point,) = EventAccumulator("tensorboard_log/p/e").Reload().Scalars("mine")
    assert (point.step, point.value) == (3, 0.5)


@pytest.mark.parametrize(
    ("name", "weights"), [("vanilla_tis_function", [0.5, 1.5, 2]), ("icepop_function", [0, 1.5, 0])]
)
def test_importance_weights_load_as_hooks(job, name, weights):
    from slimecp.hooks.loading import load_hook

    hook = load_hook("custom_tis_function_path", f"slime.backends.megatron_utils.loss.{name}")
    ratios, masks = torch.tensor([0.25, 1.5, 4]), [torch.ones(1), torch.ones(2)]
    log_probs = {"train_log_probs": list(ratios.log().split([1, 2])), "rollout_log_probs": [0 * mask for mask in masks]}
    loss, kept, metrics = hook(
        Namespace(tis_clip_low=0.5, tis_clip=2), pg_loss=torch.ones(3), loss_masks=masks, **log_probs
    )
    assert (loss.tolist(), metrics["tis_clipfrac"].tolist(), kept) == (pytest.approx(weights), [1, 0, 1], masks)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 1.5 + 8), ({"sample_denoms": [3, 0]}, 1 + 8), ({"calculate_per_token_loss": True}, 11)],
)
def test_the_reducer(slime, options, expected):
    masks = [torch.tensor([1, 1, 0]), torch.tensor([1])]
    reduce = slime("backends.megatron_utils.cp_utils.get_sum_of_sample_mean")([5, 5], [3, 1], masks, **options)
    assert reduce(torch.tensor([1.0, 2, 4, 8])) == expected
