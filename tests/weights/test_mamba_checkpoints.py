"""A checkpoint of Megatron's own hybrid model, whose Mamba layer stores each part of a fused tensor by itself.

That layer cannot be built without a GPU, so its keys are written out here. Megatron cuts and saves the tensors.
"""

import pytest
import torch
import torch.distributed as dist

import slimecp.trainer  # noqa: F401  (lets Megatron run on a CPU)

# isort: split
from megatron.core import dist_checkpointing
from megatron.core.ssm.utils import _split_tensor_factory

from harness.ranks import run_ranks
from slimecp.cli import main
from tests.weights.folders import assert_same_bits, read_tensors

CONVOLVED = {"x": 64, "B": 48, "C": 48}
PIECES = {"in_proj.weight": {"z": 64, **CONVOLVED, "dt": 4}, "conv1d.weight": CONVOLVED, "conv1d.bias": CONVOLVED}
KEYS = {
    "backbone.embeddings.weight": "embedding.word_embeddings.weight",
    "backbone.layers.0.norm.weight": "decoder.layers.0.mixer.in_proj.layer_norm_weight",
    "backbone.layers.1.norm.weight": "decoder.layers.1.mlp.linear_fc1.layer_norm_weight",
    "backbone.layers.1.mixer.up_proj.weight": "decoder.layers.1.mlp.linear_fc1.weight",
    "backbone.layers.1.mixer.down_proj.weight": "decoder.layers.1.mlp.linear_fc2.weight",
    "backbone.norm_f.weight": "decoder.final_norm.weight",
    "lm_head.weight": "output_layer.weight",
}


def write(tensors, folder):
    """The fused tensors at TP2, and the others whole."""
    rank, state, sharded = dist.get_rank(), {}, dist_checkpointing.ShardedTensor.from_rank_offsets
    for name, tensor in tensors.items():
        key = KEYS.get(name, name.replace("backbone.", "decoder."))
        if pieces := PIECES.get(name.partition("mixer.")[2]):
            own = torch.cat([piece.chunk(2)[rank] for piece in tensor.split(list(pieces.values()))])
            sizes = [size // 2 for size in pieces.values()]
            state[key] = _split_tensor_factory(sharded(key, own, (0, rank, 2)), sizes, list(pieces), 0)
        else:
            state[key] = sharded(key, tensor.clone(), replica_id=rank)
    dist_checkpointing.save({"model": state}, folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_it_is_exported_bit_for_bit(checkpoint, tmp_path):
    origin, trained = (checkpoint("nemotron_h", seed=seed, hybrid_override_pattern="M-") for seed in (0, 1))
    (tmp_path / "run/release").mkdir(parents=True)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("release")
    run_ranks(2, write, read_tensors(trained), tmp_path / "run/release")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--hf-checkpoint", str(origin)]) == 0
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(trained))
