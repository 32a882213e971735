"""Configs and engines for tests that need no Ray."""

import json
from types import SimpleNamespace

from slimecp.config import parse_config
from slimecp.engine.host import EngineHost
from slimecp.engine.server import EngineNode, ManagedEngine
from slimecp.engine.sync.protocol import SyncSource
from slimecp.system.network import LOOPBACK


def job_flags(model, *flags):
    prompts = model / "prompts.jsonl"
    prompts.write_text('{"input": "1+1", "label": "2"}\n')
    fixed = "--rollout-batch-size 8 --num-rollout 1 --rollout-max-response-len 8 --rm-type math --device cpu"
    paths = ["--hf-checkpoint", model, "--prompt-data", prompts]
    return [*map(str, paths), *fixed.split(), "--actor-num-gpus-per-node", "1", *map(str, flags)]


def job_config(model, *flags):
    return parse_config(job_flags(model, *flags))


def shapes_only(folder):
    """A checkpoint folder without weights or tokenizer."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2, **sizes}))
    return folder


def weight_source(transport):
    return SyncSource(SimpleNamespace(rollouts_trained=0, check_alive=lambda: None), transport)


def local_engine(config, logs, index=0, key=None):
    return ManagedEngine(index, config, [EngineNode(EngineHost(), LOOPBACK, gpus=(), threads=1)], logs, key)
