"""One GRPO update of the real trainer, against transformers in fp32."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from harness.ranks import run_ranks
from tests.gpu.sizes import DEVICE, ON_GPU, START_METHOD

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")

GPU_MODEL = {"hidden_size": 256, "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
TOY_MODEL = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
SHAPES = [(5, 600), (70, 1), (33, 97), (200, 1100)] if ON_GPU else [(5, 20), (9, 11)]


def update(config, sequences):
    from harness.training import train_rollout
    from slimecp.trainer import Trainer

    return train_rollout(Trainer(config), config, sequences).steps[0]


# In bf16 a small random model's gradient norm moves by a quarter in transformers too, so only fp32 is a sharp check.
@pytest.mark.parametrize(("precision", "loss_error", "norm_error"), [("--fp32", 1e-3, 5e-3), ("--bf16", 0.03, 0.5)])
def test_one_update(checkpoint, record_property, precision, loss_error, norm_error):
    import slimecp.trainer  # noqa: F401  forked ranks inherit it
    from harness import oracle
    from harness.training import random_sequences, trainer_config

    options = GPU_MODEL if ON_GPU else TOY_MODEL
    folder, reference = (checkpoint("qwen3_5_text", seed=seed, **options) for seed in (0, 1))
    flags = *oracle.FLAGS, "--load", folder, precision, "--gdn-backend", "triton", "--max-tokens-per-gpu", 4096
    config = replace(trainer_config(folder, *flags, reference=reference, batch=len(SHAPES)), device=DEVICE)
    sequences = random_sequences(shapes=SHAPES)
    backend = "nccl" if ON_GPU else "gloo"
    [step] = run_ranks(1, update, config, sequences, start_method=START_METHOD, backend=backend)
    expected = oracle.grpo(folder, reference, [sequences])
    record_property("gradient norm", f"{step['train/grad_norm']:.4f} for {expected.grad_norms[0]:.4f}")
    assert step["train/loss"] == pytest.approx(expected.losses[0], abs=loss_error)
    assert step["train/grad_norm"] == pytest.approx(expected.grad_norms[0], rel=norm_error)
