import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from harness.models import load_reference, tiny_checkpoint
from harness.shapes import qwen35_shapes
from slimecp.blocks import Attention
from slimecp.config.architecture import read_architecture
from slimecp.planner.flops import forward_flops


def test_the_formula_matches_torchs_count_of_transformers(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "qwen3")
    shapes, model, tokens = read_architecture(folder), load_reference(folder), 48
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.zeros(1, tokens, dtype=torch.long))
    # Eager attention also multiplies out the half of the matrix that the causal mask then removes.
    masked = 2 * shapes.layers * shapes.find(Attention).mixed_size * tokens * (tokens - 1)
    assert forward_flops(shapes, tokens, tokens) + masked == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize(("size", "active"), [("27B", 27e9), ("9B", 9e9), ("35B-A3B", 3.5e9)])
def test_a_token_costs_two_flops_per_active_parameter(tmp_path, size, active):
    shapes = read_architecture(qwen35_shapes(tmp_path, size))
    embedding = shapes.vocab_size * shapes.hidden_size  # a look-up, which costs nothing
    assert forward_flops(shapes, 1, 1) / 2 + embedding == pytest.approx(active, rel=0.02)
