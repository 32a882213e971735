import textwrap
from pathlib import Path

import pytest

from harness.jobs import PLUGINS, write_rows
from harness.local_job import run_locally

FLAGS = f"""
    --device cpu --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl --debug-train-only --lr 0.01
    --custom-generate-function-path {PLUGINS}.scripted --rollout-sample-filter-path {PLUGINS}.record_prompts
    --rollout-batch-size 2 --n-samples-per-prompt 4 --num-steps-per-rollout 1 --lr-decay-style constant
"""
_IMPORTS = "import os, signal\nfrom pathlib import Path\nfrom slimecp.errors import TrainerLost\n"


@pytest.fixture
def model(checkpoint):
    return checkpoint("llama", num_hidden_layers=1)


@pytest.fixture
def train(model, tmp_path, monkeypatch):
    """Runs a job in the test's folder. `plugin` is the source of `hooks`; a `before_step` there is called."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"p{row}"} for row in range(40)])

    def train(flags, *more, plugin="", **options):
        Path("hooks.py").write_text(_IMPORTS + textwrap.dedent(plugin))
        hook = "--custom-megatron-before-train-step-hook-path hooks.before_step" * ("before_step" in plugin)
        return run_locally(f"--hf-checkpoint {model} {FLAGS} {hook} {flags}", *more, **options)

    return train


def checkpoints(folder="run"):
    return [path.name.removeprefix("iter_00000") for path in sorted(Path(folder).glob("iter_*"))]


def prompts_seen():
    return Path("prompts_seen.txt").read_text().split()


def first_prompts(count):
    return [f"p{row}" for row in range(count)]
