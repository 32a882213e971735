"""The `slime.*` names that plugins import."""

import importlib
import inspect
import subprocess
import sys

from slimecp.hooks.imports import prepare_imports

PARAMETERS = {
    "utils.http_utils.post": "url payload max_retries headers",
    "utils.http_utils.get": "url",
    "utils.async_utils.run": "coroutine",
    "utils.misc.load_function": "path",
    "utils.processing_utils.load_tokenizer": "name_or_path kwargs",
    "rollout.base_types.RolloutFnTrainOutput": "samples metrics",
    "rollout.base_types.RolloutFnEvalOutput": "data metrics",
    "rollout.data_source.RolloutDataSourceWithBuffer": "args",
    "rollout.data_source.pop_first": "args rollout_id buffer num_samples",
    "rollout.filter_hub.base_types.DynamicFilterOutput": "keep reason keep_when_insufficient",
    "rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std": "args samples kwargs",
    "rollout.rm_hub.async_rm": "args sample kwargs",
    "rollout.rm_hub.batched_async_rm": "args samples kwargs",
    "rollout.rm_hub.grade_answer_verl": "response label",
    "rollout.rm_hub.math_utils.extract_answer": "text",
    "rollout.rm_hub.math_dapo_utils.compute_score": "solution_str ground_truth strict_box_verify",
    "rollout.sft_rollout.generate_rollout": "args rollout_id data_buffer evaluation",
    "rollout.sglang_rollout.generate": "args sample sampling_params",
    "rollout.sglang_rollout.generate_and_rm": "args sample sampling_params evaluation",
    "rollout.sglang_rollout.generate_and_rm_group": "args group sampling_params evaluation",
    "rollout.sglang_rollout.generate_rollout": "args rollout_id data_source evaluation",
}


def served(path):
    prepare_imports()
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"slime.{module}"), name)


def test_signatures(job):
    assert {path: " ".join(inspect.signature(served(path)).parameters) for path in PARAMETERS} == PARAMETERS


def test_singletons_are_per_class(job):
    first, second = (served("utils.misc.SingletonMeta")(name, (), {}) for name in "AB")
    assert first() is first()
    assert first() is not second()


def test_ours_wins_over_a_slime_checkout_in_spawned_processes_too(tmp_path):
    (tmp_path / "slime").mkdir()
    (tmp_path / "slime" / "__init__.py").write_text("raise RuntimeError('the checkout was imported')")
    (tmp_path / "plugin.py").write_text(
        "from slime.utils.types import Sample\ndef home(sample): return type(sample) is Sample, Sample.__module__"
    )
    driver = """
import multiprocessing, sys
from slimecp.hooks.imports import load_function
from slimecp.sample import Sample
home = load_function("plugin.home")
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(home(Sample()), pool.apply(home, [Sample()]), "torch" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", driver], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert run.stdout == "(True, 'slimecp.sample') (True, 'slimecp.sample') False\n", run.stderr
