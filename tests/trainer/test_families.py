"""One set of ranks takes each family through training with shared prefixes, saving and export, and then through LoRA.

transformers and PEFT say what must come out. `python -m benchmarks.family_job` does the like with real engines.
"""

import pytest
import torch

from harness import nemotron, oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import grouped_sequences, layout_flags, train_rollout, trainer_config
from slimecp.cli import main
from slimecp.trainer import Trainer
from tests.trainer.test_lora import LORA, assert_close, factors_of, random_adapter, with_adapter
from tests.weights.folders import assert_same_bits, read_tensors, rewritten

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "error:Found missing adapter keys")

SEQUENCES = grouped_sequences([(37, [9, 0, 21]), (2, [30]), (11, [3, 14])], scored_prefix=8)
FULL, SELECTIVE, AUTO = (("--recompute-granularity", kind) for kind in ("full", "selective", "auto"))
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
MLP = [f"{parent}.{name}_proj" for parent in ("mlp", "shared_experts") for name in ("gate", "up", "down")]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
MOONLIGHT = {"q_lora_rank": None, "n_shared_experts": 2, "rope_parameters": None, "num_hidden_layers": 2}
# Without experts, TP goes without sequence parallelism.
DENSE = {"first_k_dense_replace": 2, "num_hidden_layers": 2, "rope_interleave": False, "v_head_dim": 32}
MAMBA, UNGATED = [*ATTENTION, "in_proj", "up_proj", "down_proj"], ["experts.up_proj", "experts.down_proj"]
KIMI = [*ATTENTION, "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj", *LATENT[2:4], *MLP]
NEXT_LAYER = "model.layers.4.eh_proj.weight"  # of a draft that is stored as one more layer

# A family, changes to its small shape, a layout, flags, what PEFT is to adapt, and a tensor that is only carried along.
ROWS = {
    "deepseek_v3": ("deepseek_v3", {}, {"tp": 2, "cp": 2, "ep": 2}, FULL, (LATENT + MLP, EXPERTS), NEXT_LAYER),
    "moonlight": ("deepseek_v3", MOONLIGHT, {"cp": 3}, SELECTIVE, (["q_proj", *LATENT[2:], *MLP], EXPERTS), None),
    "kimi_k2": ("kimi_k2", {}, {"pp": 2, "tp": 2}, AUTO, (LATENT + MLP, EXPERTS), None),
    "glm4_moe_lite": ("glm4_moe_lite", {}, {"cp": 2, "ep": 2}, (), (LATENT + MLP, EXPERTS), NEXT_LAYER),
    "latent, all dense": ("deepseek_v3", DENSE, {"tp": 2}, SELECTIVE, (LATENT + MLP[:3], None), None),
    "kimi_linear": ("kimi_linear", {}, {"tp": 2, "cp": 2, "ep": 2}, FULL, (KIMI, EXPERTS), None),
    "kimi_linear, dense": (
        "kimi_linear",
        {"first_k_dense_replace": 4},
        {"tp": 2, "pp": 2},
        SELECTIVE,
        (KIMI[:-3], None),
        None,
    ),
    "mimo": ("mimo", {}, {"pp": 2}, FULL, (ATTENTION + MLP[:3], None), "model.mtp_layers.0.input_proj.weight"),
    "nemotron_h, dense": ("nemotron_h", nemotron.DENSE, {"tp": 2, "cp": 3}, SELECTIVE, (MAMBA, None), None),
    "nemotron_h": (
        "nemotron_h",
        {},
        {"pp": 2, "cp": 2, "ep": 2},
        FULL,
        (MAMBA, UNGATED),
        "mtp.layers.0.eh_proj.weight",
    ),
    "nemotron_h, latent": (
        *("nemotron_h", nemotron.LATENT, {"tp": 2, "ep": 2}, FULL),
        *(([*MAMBA, "fc1_latent_proj", "fc2_latent_proj"], UNGATED), None),
    ),
    "glm4": ("glm4", {}, {"tp": 2, "cp": 2, "sp": True}, FULL, ([*ATTENTION, "gate_up_proj", "down_proj"], None), None),
    "minimax_m2": ("minimax_m2", {"num_hidden_layers": 2}, {"tp": 4, "ep": 2}, FULL, (ATTENTION, EXPERTS), None),
    "glm4_moe": (
        "glm4_moe",
        {"norm_topk_prob": False},
        {"tp": 2, "ep": 2},
        FULL,
        (ATTENTION + MLP, EXPERTS),
        NEXT_LAYER,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options", "layout", "flags", "adapted", "carried"), ROWS.values(), ids=ROWS)
def test_a_family_trains_exports_and_takes_lora(checkpoint, tmp_path, family, options, layout, flags, adapted, carried):
    folder, extra = checkpoint(family, **options), {carried: torch.randn(32, 64)} if carried else {}
    origin = rewritten(folder, tmp_path / "origin", lambda tensors: tensors | extra)
    start = random_adapter(folder, tmp_path / "start", *adapted)
    flags = *oracle.FLAGS, *layout_flags(**layout), *flags, "--share-prefixes", "on"
    whole = trainer_config(origin, *flags, "--save", tmp_path / "run", reference=origin, batch=len(SEQUENCES))
    low_rank = trainer_config(origin, *flags, *LORA, "--lora-adapter-path", start, batch=len(SEQUENCES))

    def train(config, name):
        trainer = Trainer(config)
        metrics = train_rollout(trainer, config, SEQUENCES).steps[0]
        trainer.save_hf(str(tmp_path / name))
        if config.checkpoint.save:
            trainer.save(0)
        return metrics, dict(trainer.named_weights())

    results = run_ranks(whole.world_size, lambda: (train(whole, "whole"), train(low_rank, "low_rank")), timeout=240)
    (metrics, sent), (lora_metrics, lora_sent) = results[0]

    expected = oracle.grpo(folder, folder, [SEQUENCES])
    assert metrics["train/loss"] == pytest.approx(expected.losses[0], abs=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(expected.grad_norms[0], rel=2e-4)
    oracle.assert_same_update(folder, sent, expected.weights)
    assert all(torch.equal(other[0][1][name], tensor) for other in results for name, tensor in sent.items())
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "offline")]) == 0
    for export in ("whole", "offline"):
        assert_same_bits(read_tensors(tmp_path / export), sent | extra)

    model = with_adapter(folder, start, trainable=True)
    before = {name: factor.clone() for name, factor in factors_of(model).items()}
    with_adapter(folder, start).merge_and_unload().save_pretrained(tmp_path / "reference")
    expected = oracle.grpo(model, tmp_path / "reference", [SEQUENCES], frozen="^(?!.*lora_)")
    assert lora_metrics["train/grad_norm"] == pytest.approx(expected.grad_norms[0], rel=1e-3)
    exported = with_adapter(folder, tmp_path / "low_rank/adapter")
    assert_close(factors_of(exported), factors_of(model), before)
    merged = oracle.text_weights(exported.merge_and_unload())
    torch.testing.assert_close(oracle.text_weights(load_reference(tmp_path / "low_rank")), merged)
    torch.testing.assert_close(lora_sent, merged)
