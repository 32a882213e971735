import math
from dataclasses import replace

import pytest

from harness.shapes import qwen35_shapes
from slimecp.blocks import Attention, Layer, Mlp, Moe
from slimecp.blocks.model_table import weight_table
from slimecp.config.architecture import read_architecture
from slimecp.config.shapes import shape_problems, shape_values
from slimecp.planner.flops import forward_flops
from slimecp.planner.parameters import ParameterCounts


def test_a_hybrid_that_is_cut_off_before_its_attention_takes_the_whole_models_flags(tmp_path):
    flags = shape_values(read_architecture(qwen35_shapes(tmp_path / "whole", "27B")))
    model = read_architecture(qwen35_shapes(tmp_path, "27B", num_hidden_layers=1))
    assert (flags["num_attention_heads"], flags["num_query_groups"], model.find(Attention)) == (24, 4, None)
    assert not list(shape_problems(flags | {"num_layers": 1}, model))


@pytest.mark.parametrize("blocks", [(), (Mlp(8, 8), Mlp(8, 16)), (Attention(8, 1, 1, 8),) * 2])
def test_a_layer_has_one_block_of_each_sort_at_most(blocks):
    with pytest.raises(ValueError, match="a mixer, a feed-forward block, or one of each"):
        Layer(*blocks)


def test_layers_may_differ_in_their_feed_forward_blocks(tmp_path):
    sparse = read_architecture(qwen35_shapes(tmp_path, "35B-A3B", num_hidden_layers=4))
    dense = replace(sparse, stack=tuple(Layer(layer.blocks[0], Mlp(2048, 128)) for layer in sparse.stack))
    mixed = replace(sparse, stack=dense.stack + sparse.stack)
    assert (mixed.find(Mlp).size, mixed.find(Moe)) == (128, sparse.find(Moe))
    assert forward_flops(mixed, 100, 0) == forward_flops(dense, 100, 0) + forward_flops(sparse, 100, 0)
    in_table = sum(math.prod(entry.local_shape(1)) for entry in weight_table(mixed))
    assert ParameterCounts(mixed).total == in_table - mixed.hidden_size  # it leaves the final norm out
