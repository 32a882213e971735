import math
import pickle
from dataclasses import replace

import pytest

from harness.shapes import qwen35_shapes
from slimecp.blocks import Attention, GatedDeltaNet, Layer, Mlp, Moe
from slimecp.blocks.model_table import weight_table
from slimecp.config.architecture import Architecture, GdnShape, read_architecture
from slimecp.planner.flops import forward_flops
from slimecp.planner.parameters import ParameterCounts

FLAT = {
    "family": "qwen3_5",
    "model_type": "qwen3_5_text",
    "vocab_size": 256,
    "hidden_size": 32,
    "ffn_size": 64,
    "layer_types": ("linear_attention", "full_attention"),
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 16,
    "norm_eps": 1e-6,
    "tied_embeddings": False,
    "max_positions": 4096,
    "rope": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "qk_norm": True,
    "qkv_bias": False,
    "attention_gate": True,
    "zero_centered_norm": True,
    "gdn": GdnShape(2, 4, 16, 16, 4),
    "moe": None,
}


def test_flat_shapes_make_the_layers_and_read_back():
    model = Architecture(**FLAT)
    attention, gdn = Attention(32, 4, 2, 16, qk_norm=True, gated=True), GatedDeltaNet(32, FLAT["gdn"])
    assert model.stack == (Layer(gdn, Mlp(32, 64)), Layer(attention, Mlp(32, 64)))
    assert {name: getattr(model, name) for name in FLAT} == FLAT
    assert Architecture(*FLAT.values()) == model == pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "change", [{"layer_types": ("full_attention",) * 3}, {"kv_heads": 4}, {"hidden_size": 64}, {"norm_eps": 0.1}]
)
def test_replacing_a_flat_shape_rebuilds_the_layers(change):
    model = Architecture(**FLAT)
    assert model.token_flops  # so that a stale cached value would show
    changed, made = replace(model, **change), Architecture(**FLAT | change)
    assert changed == made
    assert changed.token_flops == made.token_flops


def test_a_kind_that_no_layer_has_keeps_its_sizes(tmp_path):
    model = read_architecture(qwen35_shapes(tmp_path, "27B", num_hidden_layers=1))
    assert (model.layer_types, model.heads, model.kv_heads) == (("linear_attention",), 24, 4)


def test_layers_may_differ_in_their_feed_forward_blocks(tmp_path):
    sparse = read_architecture(qwen35_shapes(tmp_path, "35B-A3B", num_hidden_layers=4))
    dense = replace(sparse, stack=tuple(Layer(layer.mixer, Mlp(2048, 128)) for layer in sparse.stack))
    mixed = replace(sparse, stack=dense.stack + sparse.stack)
    assert (mixed.ffn_size, mixed.moe) == (128, sparse.only(Moe).shape)
    assert forward_flops(mixed, 100, 0) == forward_flops(dense, 100, 0) + forward_flops(sparse, 100, 0)
    in_table = sum(math.prod(entry.local_shape(1)) for entry in weight_table(mixed))
    assert ParameterCounts(mixed).total == in_table - mixed.hidden_size  # it leaves the final norm out
