"""Runs every Python example of the manual, and the first run's commands as far as they need no GPU."""

import asyncio
import importlib
import os
import re
import shlex
import sys
import types

import openai
import pytest
import torch

from harness.models import load_reference
from harness.ranks import run_ranks
from harness.shapes import qwen35_shapes
from harness.training import random_sequences, train_rollout, trainer_config
from slimecp.cli import main
from slimecp.config import parse_config
from slimecp.hooks.imports import prepare_imports
from slimecp.sample import Sample
from slimecp.trainer import Trainer
from tests.manual.pages import PAGES, ROOT, code_blocks

MODEL = "Qwen/Qwen3.5-4B"
# Their examples need a setting, or only define functions, so each has a test of its own below.
TESTED_BY_NAME = ("plugins.md", "agents.md", "lora.md", "context-parallelism.md")


def examples(name, model=MODEL):
    """Runs a page's examples in order, with a small model for the one that they name. Returns what they define."""
    page, module = ROOT / "docs" / name, types.ModuleType("example")
    for code in code_blocks(page, "python"):
        exec(compile(code.replace(MODEL, str(model)), name, "exec"), vars(module))
    return module


@pytest.fixture
def testing(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    prepare_imports()  # importing the module below does so only the first time
    return importlib.import_module("slimecp.plugins.testing")


def run_generator(testing, monkeypatch, example, model, name):
    """As a job would call the example's `generate`, against a model that answers 4."""
    monkeypatch.setitem(sys.modules, name, example)
    args = testing.make_args(hf_checkpoint=str(model), rm_type="math", custom_generate_function_path=f"{name}.generate")
    with testing.scripted_model(args, lambda prompt: r"\boxed{4}"):
        return args, testing.run_sample(args, Sample(prompt="2 + 2?", label="4", index=0))


@pytest.mark.parametrize(
    "name", [page.name for page in PAGES[2:] if code_blocks(page, "python") and page.name not in TESTED_BY_NAME]
)
def test_examples_that_stand_alone(name, testing, checkpoint):
    assert any(not key.startswith("_") for key in vars(examples(name, checkpoint("qwen3"))))


def test_plugins(testing, checkpoint, monkeypatch):
    example = examples("plugins.md", checkpoint("qwen3"))
    assert [asyncio.run(example.exact(None, Sample(response="It is 4.", label=label))) for label in "45"] == [1, 0]
    example.test_reward()
    example.test_generator()
    _, sample = run_generator(testing, monkeypatch, example, checkpoint("qwen3"), "manual_generator")
    assert (sample.reward, sample.status) == (1, Sample.Status.COMPLETED)
    assert len(sample.rollout_log_probs) == sample.response_length > 0


def test_agents(testing, checkpoint, monkeypatch):
    async def my_agent(prompt, **address):
        async with openai.AsyncOpenAI(**address, http_client=openai.DefaultAsyncHttpxClient(trust_env=False)) as client:
            reply = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": prompt}])
        return reply.choices[0].message.content

    project = types.SimpleNamespace(my_agent=my_agent, score=lambda answer: float(r"\boxed{4}" in answer))
    monkeypatch.setitem(sys.modules, "my_project", project)
    example = examples("agents.md")
    args, (sample,) = run_generator(testing, monkeypatch, example, checkpoint("qwen3"), "manual_agent")
    example.serve(example.GenerateState(args))[1].stop()
    assert sample.reward == 1 and sum(sample.loss_mask) > 0


def export_after_one_step(config, folder):
    trainer = Trainer(config)
    train_rollout(trainer, config, random_sequences(shapes=[(5, 9), (4, 7)]), 0)
    trainer.save_hf(folder)


def test_lora(checkpoint, tmp_path, monkeypatch):
    base = checkpoint("qwen3")
    config = trainer_config(base, "--lora-rank", 2, "--target-modules", "all-linear", "--lr", 0.01, batch=2)
    run_ranks(1, export_after_one_step, config, str(tmp_path / "exported"))
    monkeypatch.chdir(tmp_path)
    models = examples("lora.md", base).model, load_reference(tmp_path / "exported"), load_reference(base)
    with torch.no_grad():
        adapted, merged, original = (model(torch.arange(8)[None]).logits for model in models)
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=1e-4)
    assert (adapted - original).abs().max() > 1e-2


def test_ops():
    example = examples("context-parallelism.md")
    assert example.whole.shape == (210, 2, 32) and example.positions.max() == 119
    assert all(result.isfinite().all() for result in (example.y, example.whole, example.a, example.r))


def test_the_first_run_loads_its_data_and_fits(checkpoint, tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/start.md"
    commands = "\n".join(code_blocks(page, "bash")).replace("\\\n", " ")
    flags = shlex.split(re.search(r"FLAGS=\((.*?)\)", commands, re.DOTALL)[1])
    on_a_cpu = shlex.split(re.search(r'train.py "\$\{FLAGS\[@\]\}" (.+)', commands)[1])
    small = ["--hf-checkpoint", str(checkpoint("qwen3"))]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "math.jsonl").write_text(code_blocks(page, "json")[0])

    assert main(["data", *flags, *small]) == 0
    assert "2 prompts" in capsys.readouterr().out
    assert main(["plan", *flags, "--hf-checkpoint", str(qwen35_shapes(tmp_path, "4B"))]) == 0
    assert parse_config([*flags, *on_a_cpu, *small]).world_size == 1
