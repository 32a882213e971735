"""A rope override gives the trainer, SGLang and an export the same rotary embedding, or is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from harness.models import tiny_checkpoint
from harness.shapes import qwen35_shapes
from slimecp.config import parse_config
from slimecp.config.architecture import read_architecture
from slimecp.config.rope_override import FLAG
from slimecp.engine.options import model_override
from slimecp.errors import UsageError
from slimecp.weights.hf_export import export_hf

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def configured(folder, override):
    text = override if isinstance(override, str) else json.dumps(override)
    return parse_config(["--hf-checkpoint", str(folder), *([FLAG, text] if override else [])], "plan")


def given_to_sglang(config):
    return json.loads((model_override(config) or ["{}"])[-1])


@pytest.mark.parametrize(
    ("family", "override"),
    [
        ("qwen3_5", {"text_config": {"rope_parameters": YARN}}),
        ("qwen3_5", {"rope_scaling": {"type": "yarn", "factor": 4}}),
        ("qwen3_5_text", {"text_config": {"rope_scaling": YARN}}),
        ("qwen3_next", {"rope_scaling": YARN, "rope_theta": 5000}),
        ("qwen3", {"rope_scaling": YARN, "max_position_embeddings": 16384}),
    ],
    ids=str,
)
def test_sglang_and_the_trainer_read_the_same_yarn_and_its_whole_window(tmp_path, family, override):
    from sglang.srt.utils import hf_transformers_utils as sglang

    original = read_architecture(tiny_checkpoint(tmp_path, family)).rope
    config = configured(tmp_path, override)
    expected = original | YARN | {"rope_theta": override.get("rope_theta", original["rope_theta"])}
    assert config.architecture.rope == expected
    served = sglang.get_config(str(tmp_path), False, model_override_args=given_to_sglang(config))
    text = sglang.get_hf_text_config(served)
    assert sglang.get_rope_config(text) == (expected["rope_theta"], expected | {"type": "yarn"})
    assert sglang.get_context_length(text) == 16384


def test_yarn_in_the_checkpoint_opens_the_window_too(tmp_path):
    rope = YARN | {"original_max_position_embeddings": 262144}
    config = configured(qwen35_shapes(tmp_path, "27B", rope_parameters=rope), None)
    assert given_to_sglang(config) == {"text_config": {"max_position_embeddings": 1 << 20}}
    assert given_to_sglang(configured(qwen35_shapes(tmp_path, "4B"), None)) == {}


def test_what_leaves_the_model_as_it_is_passes(tmp_path):
    override = {"language_model_only": True, "text_config": {"rms_norm_eps": 1e-6}}
    assert given_to_sglang(configured(qwen35_shapes(tmp_path, "4B"), override)) == override


def test_an_export_has_the_rope_that_it_was_trained_with(tmp_path):
    origin = tiny_checkpoint(tmp_path / "origin", "qwen3", dtype=torch.bfloat16)
    shape = configured(origin, {"rope_scaling": YARN}).architecture
    export_hf(load_file(origin / "model.safetensors").items(), origin, tmp_path / "out", shape)
    assert AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == shape.rope


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("{'a': 1}", "is not valid JSON"),
        ("[1]", "must be a JSON object"),
        ({"text_config": {"rms_norm_eps": 0.1}}, "only the rotary embedding can be changed, not rms_norm_eps"),
        ({"num_hidden_layers": 8}, "not num_hidden_layers"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor must be a number above 0, not null"),
        ({"rope_scaling": YARN | {"attention_factor": 2}}, "would not agree on attention_factor"),
        ({"partial_rotary_factor": 0.5}, "would not agree on partial_rotary_factor"),
        ({"rope_is_neox_style": False}, "would not agree on rope_is_neox_style"),
    ],
)
def test_anything_else_is_refused(tmp_path, override, message):
    with pytest.raises(UsageError, match=f"^{FLAG}.*{message}"):
        configured(qwen35_shapes(tmp_path, "4B"), override)
