"""slime's checkpoints of the families with latent attention, a sigmoid router or norms of their own."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from slimecp.cli import main
from tests.weights.folders import assert_same_bits, read_tensors
from tests.weights.megatron_checkpoints import write_slime_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

TWO_LAYERS = {"num_hidden_layers": 2}
# Megatron's own attention needs Transformer Engine for values that are narrower than the keys.
LATENT = TWO_LAYERS | {"rope_parameters": None, "v_head_dim": 24}


def assert_exports_as(root, trained, origin, out):
    assert main(["export", str(root), str(out), "--hf-checkpoint", str(origin)]) == 0
    assert_same_bits(read_tensors(out), read_tensors(trained))


@pytest.mark.parametrize(
    ("family", "options", "writer"),
    [
        ("deepseek_v3", LATENT | {"num_experts_per_tok": 4}, {"ep": 2}),
        ("glm4_moe", TWO_LAYERS, {"tp": 2}),
    ],
    ids=["deepseek_v3", "glm4_moe"],
)
def test_what_megatron_wrote_exports_bit_for_bit(checkpoint, tmp_path, family, options, writer):
    trained, origin = checkpoint(family, seed=1, **options), checkpoint(family, **options)
    root = write_slime_checkpoint(trained, tmp_path / "torch_dist", **writer)
    assert_exports_as(root, trained, origin, tmp_path / "out")


def glm4_layer(take):
    return {
        "self_attention.linear_qkv.bias": by_group(take, "bias"),
        "mlp.linear_fc1.layer_norm_weight": take("post_attention_layernorm.weight"),
        "mlp.linear_fc1.weight": take("mlp.gate_up_proj.weight"),
        "mlp.linear_fc2.weight": take("mlp.down_proj.weight"),
        **{f"post_{block}_layernorm.weight": take(f"post_{block}_layernorm.weight") for block in ("self_attn", "mlp")},
    }


def minimax_layer(take):
    def experts(*names):
        rows = ([take(f"block_sparse_moe.experts.{number}.{name}.weight") for name in names] for number in range(8))
        return torch.stack([torch.cat(parts) for parts in rows])

    return {
        **{f"self_attention.{side}_norm.weight": take(f"self_attn.{side}_norm.weight") for side in "qk"},
        "pre_mlp_layernorm.weight": take("post_attention_layernorm.weight"),
        "mlp.router.weight": take("block_sparse_moe.gate.weight"),
        "mlp.router.expert_bias": take("block_sparse_moe.e_score_correction_bias"),
        "mlp.experts.experts.linear_fc1.weight": experts("w1", "w3"),
        "mlp.experts.experts.linear_fc2.weight": experts("w2"),
    }


def by_group(take, kind):
    return torch.cat([take(f"self_attn.{side}_proj.{kind}").unflatten(0, (2, -1)) for side in "qkv"], 1).flatten(0, 1)


@pytest.mark.parametrize(("family", "layer"), [("glm4", glm4_layer), ("minimax_m2", minimax_layer)])
def test_the_layers_of_slimes_plugins_export_bit_for_bit(checkpoint, tmp_path, family, layer):
    """Stock Megatron cannot build these, so their tensors are laid out here, under the names that slime converts."""
    trained, origin = checkpoint(family, seed=1, **TWO_LAYERS), checkpoint(family, **TWO_LAYERS)
    tensors = read_tensors(trained)
    stored = {
        "embedding.word_embeddings.weight": tensors["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": tensors["model.norm.weight"],
        "output_layer.weight": tensors["lm_head.weight"],
    }
    for number in range(2):

        def take(name, prefix=f"model.layers.{number}."):
            return tensors[prefix + name]

        held = layer(take) | {
            "self_attention.linear_qkv.layer_norm_weight": take("input_layernorm.weight"),
            "self_attention.linear_qkv.weight": by_group(take, "weight"),
            "self_attention.linear_proj.weight": take("self_attn.o_proj.weight"),
        }
        stored |= {f"decoder.layers.{number}.{name}": tensor for name, tensor in held.items()}
    dcp.save(stored, checkpoint_id=tmp_path / "torch_dist", no_dist=True)
    assert_exports_as(tmp_path / "torch_dist", trained, origin, tmp_path / "out")
