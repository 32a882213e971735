import json

import pytest

from harness.kimi import kimi_shapes
from harness.launchers import SCRIPTS
from harness.nemotron import nano_shapes
from harness.released import CONFIGS, released_shapes
from harness.shapes import qwen35_shapes
from slimecp.config import parse_config

_LLAMA_3B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


@pytest.fixture
def flags_for(tmp_path):
    """`flags_for(size, *flags, layers=None)`: a command line for a released model. A flag may hold several words."""

    def build(size, *flags, layers=None):
        parent, overrides = tmp_path / str(layers), {"num_hidden_layers": layers} if layers else {}
        if size == "llama-3B":
            (folder := parent / size).mkdir(parents=True, exist_ok=True)
            (folder / "config.json").write_text(json.dumps(_LLAMA_3B | overrides))
        elif size.startswith("nemotron"):
            folder = nano_shapes(parent, **overrides, moe_latent_size=1024 if size.endswith("latent") else None)
        elif size == "kimi-linear":
            folder = kimi_shapes(parent, **overrides)
        elif size == "retnet-3B":
            (folder := parent / size).mkdir(parents=True, exist_ok=True)
            config = json.loads((SCRIPTS / "models" / size / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | ({"decoder_layers": layers} if layers else {})))
        elif size in CONFIGS:
            folder = released_shapes(parent, size, **overrides)
        else:
            folder = qwen35_shapes(parent, size, **overrides)
        return ["--hf-checkpoint", str(folder), *(word for flag in flags for word in str(flag).split())]

    return build


@pytest.fixture
def config_for(flags_for):
    return lambda *args, **options: parse_config(flags_for(*args, **options), "plan")
