import shlex

import pytest

from harness.shapes import qwen35_shapes
from slimecp.config import parse_config
from slimecp.errors import UsageError

BASE = """--hf-checkpoint Qwen3.5-27B --prompt-data prompts.jsonl --device cpu --num-rollout 10 --rollout-batch-size 8
    --n-samples-per-prompt 8 --rollout-max-response-len 64"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for size in ("27B", "35B-A3B"):
        qwen35_shapes(tmp_path, size)
    (tmp_path / "prompts.jsonl").write_text('{"input": "a"}\n')
    (tmp_path / "empty.yaml").touch()
    return tmp_path


def parse(flags="", base=BASE, purpose="train"):
    """A valid 27B job on 8 GPUs, with `flags` on top."""
    return parse_config(shlex.split(f"{base} {flags}"), purpose)


def refusal(*args, **kwargs):
    with pytest.raises(UsageError) as caught:
        parse(*args, **kwargs)
    return str(caught.value)
