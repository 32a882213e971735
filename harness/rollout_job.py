"""Opens `Rollouts` against a scripted engine, with plugins written into the test's own folder."""

import json
import os
import sys
import textwrap

import pytest

from harness.scripted_engine import ScriptedEngine
from slimecp.config import parse_config
from slimecp.data.tokenizer import checkpoint_tokenizer
from slimecp.generation import http, watchdog
from slimecp.generation.rollouts import Rollouts
from slimecp.hooks.loading import load_hook

_PLUGIN_IMPORTS = "import asyncio\nfrom slime.utils.types import Sample\ncalls = []\n"


class RolloutJob:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.tokenizer = checkpoint_tokenizer(str(model), False)
        self.engine = ScriptedEngine(self.tokenizer)
        self.rollouts = None
        self.write_rows("prompts.jsonl", [{"input": f"q{row}", "label": "1"} for row in range(10)])

    def write_rows(self, name, rows):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def write_plugin(self, source):
        """As the module `plugin`, which has `Sample`, `asyncio` and an empty list `calls`."""
        (self.folder / "plugin.py").write_text(_PLUGIN_IMPORTS + textwrap.dedent(source))

    @property
    def calls(self):
        return sys.modules["plugin"].calls

    def open(self, flags="", *more_flags, length="--num-rollout 10"):
        """Two groups of two per rollout, unless `flags` say otherwise."""
        if self.rollouts:
            self.rollouts.close()
        usual = (
            f"--hf-checkpoint {self.model} --device cpu --actor-num-gpus-per-node 1 {length} "
            "--prompt-data prompts.jsonl --label-key label --rm-type math "
            "--rollout-batch-size 2 --n-samples-per-prompt 2 --rollout-max-response-len 32"
        )
        config = parse_config([*usual.split(), *flags.split(), *more_flags])
        self.rollouts = Rollouts(config)
        self.rollouts.connect(None if config.debug.debug_train_only else self.engine)
        return self.rollouts


@pytest.fixture
def job(tmp_path, checkpoint, monkeypatch):
    model = checkpoint("qwen3")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.setattr(http, "RETRY_SECONDS", 0.002)
    monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.02)
    # Checking --sglang-* flags imports SGLang, which these tests have no other use for.
    monkeypatch.setattr("slimecp.generation.rollouts.plugin_attributes", lambda config: {})
    job = RolloutJob(tmp_path, model)
    yield job
    if job.rollouts:
        job.rollouts.close()
    job.engine.close()
    sys.modules.pop("plugin", None)
    load_hook.cache_clear()
