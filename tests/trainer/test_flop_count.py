import pytest

from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.planner.flops import forward_flops
from slimecp.trainer import Trainer

SEQUENCES = random_sequences(shapes=[(40, 60), (10, 90)])  # a micro-batch each, without padding


def ratios(config):
    trainer = Trainer(config)
    return [train_rollout(trainer, config, SEQUENCES, n).rollout["perf/executed_over_model_flops"] for n in range(2)]


@pytest.mark.parametrize("recomputed", [False, True])
def test_the_logged_ratio_counts_the_logits_and_what_is_recomputed(checkpoint, recomputed):
    flags = ("--recompute-granularity", "full", "--gpu-memory-gib", 1e-6) * recomputed  # with no room to keep anything
    layout = layout_flags(pp=2) if recomputed else layout_flags(cp=2)
    config = trainer_config(checkpoint("qwen3"), *flags, *layout, "--max-tokens-per-gpu", 50, batch=2)
    model = config.architecture
    whole = sum(forward_flops(model, 100, each.loss_mask.sum()) for each in SEQUENCES)
    layers, last_projections = 2 * forward_flops(model, 100, 0), 200 * model.layers * 2 * 32 * 64
    repeated = whole - last_projections if recomputed else whole - layers
    assert run_ranks(2, ratios, config) == [pytest.approx([1 + repeated / (3 * whole)] * 2)] * 2
