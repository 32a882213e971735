"""`slimecp.plugins.testing`, as a plugin's own unit tests use it."""

import importlib
from argparse import Namespace

import pytest

from slimecp.errors import JobError
from slimecp.generation.state import GenerateState
from slimecp.hooks.imports import load_function, prepare_imports
from slimecp.sample import Sample


@pytest.fixture
def testing(job):
    """Imported late, since that changes the path, which `job` restores."""
    prepare_imports()
    yield importlib.import_module("slimecp.plugins.testing")
    GenerateState.clear_instance()


def test_args_have_every_default_and_are_made_anew(testing):
    first = testing.make_args(rollout_temperature=0.5, mine=1)
    first.apply_chat_template_kwargs["changed"] = True
    assert (first.rollout_temperature, first.mine, first.n_samples_per_prompt) == (0.5, 1, 1)
    second = testing.make_args()
    assert (second.rollout_temperature, second.apply_chat_template_kwargs, hasattr(second, "mine")) == (1, {}, False)
    assert GenerateState(None).args is second


@pytest.mark.parametrize(("limit", "status", "reward"), [(99, "completed", 1), (3, "truncated", 0)])
def test_a_sample_is_generated_hooked_and_scored(job, testing, limit, status, reward):
    job.write_plugin("def hook(args, sample, evaluation): calls.append((sample.reward, evaluation))")
    args = testing.make_args(
        hf_checkpoint=str(job.model),
        rm_type="math",
        rollout_max_response_len=limit,
        rollout_sample_hook_path=["plugin.hook"],
    )
    with testing.scripted_model(args, lambda prompt: rf"\boxed{{{prompt[0]}}}") as requests:
        sample = testing.run_sample(args, Sample(prompt="4 times 1?", label="4"))
    written = job.tokenizer.encode(r"\boxed{4}" + job.tokenizer.eos_token, add_special_tokens=False)[:limit]
    assert sample.tokens == requests[0]["input_ids"] + written
    assert (sample.status.value, sample.reward, len(sample.rollout_log_probs)) == (status, reward, len(written))
    assert job.calls == [(None, False)]


def test_a_bad_sample_fails_as_in_a_job(job, testing):
    job.write_plugin("def generate(args, sample, params): return Sample(tokens=[1], response_length=1, reward=0)")
    args = testing.make_args(custom_generate_function_path="plugin.generate")
    with pytest.raises(JobError, match=r"plugin\.generate .* must hold a prompt"):
        testing.run_sample(args, Sample())
    assert testing.run_sample(args, Sample(), evaluation=True).reward == 0


@pytest.mark.parametrize("kind", [Namespace, lambda **values: type("Args", (), values)()])
def test_the_buffered_data_source_needs_only_the_args_that_slimes_does(job, kind):
    args = kind(rollout_global_dataset=False, buffer_filter_path=None, n_samples_per_prompt=2)
    source = load_function("slime.rollout.data_source.RolloutDataSourceWithBuffer")(args)
    first, second = source.get_samples(2)
    assert [(sample.group_index, sample.index) for sample in first + second] == [(0, 0), (0, 1), (1, 2), (1, 3)]
    source.add_samples([second])
    assert source.get_samples(1) == [second]
