"""One GRPO step of the real trainer, against transformers in fp32: the loss, and every tensor's gradient."""

import re
from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from harness.ranks import run_ranks
from tests.gpu.sizes import DEVICE, MODEL, ON_GPU, START_METHOD

pytestmark = pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")

SHAPES = [(5, 600), (70, 1), (33, 97), (200, 1100)] if ON_GPU else [(5, 20), (9, 11)]
# Of each expert. The first, one between and the last get no token: each is an empty group of the grouped product.
POPULARITY = torch.tensor([0.0, 5, 1, 3, 0, 2, 2, 0])
# The loss, the gradient's norm, and each tensor's gradient. At the GPU's sizes a CPU in bf16 is off by 2e-6, 0.06% and
# 1.5%, and the margin is for kernels that round in other places. The few toy tokens average less away: 4.2%.
TOLERANCES = {"--fp32": (1e-4, 1e-3, 2e-3), "--bf16": (1e-3, 0.01, 0.05 if ON_GPU else 0.1)}


def gradients(config, sequences):
    from harness.training import train_rollout
    from slimecp.trainer import Trainer

    trainer = Trainer(config)
    step = train_rollout(trainer, config, sequences).steps[0]
    buffers = {parameter: parameter.main_grad for parameter in trainer._models.parameters()}
    return step, {name: gradient.cpu().clone() for name, gradient in trainer._gatherer.named_tensors(buffers)}


def steady_checkpoint(folder, family, mtp=False):
    """A random model amplifies rounding, and its routers' near ties flip. This one does neither.

    Its layers add little to the residual stream, as trained ones do. The stream's first coordinates hold each token's
    experts, which no layer overwrites and the routers read. It is stored in bf16, so both sides get the same values.
    """
    from safetensors.torch import load_file, save_file

    from harness.models import tiny_checkpoint

    tiny_checkpoint(folder, family, dtype=torch.bfloat16, mtp=mtp, **MODEL)
    tensors, experts = load_file(folder / "model.safetensors"), len(POPULARITY)
    for name, tensor in tensors.items():
        if "embed_tokens" in name:
            tensor *= tensor.shape[1] ** 0.5
            chosen = POPULARITY.expand(len(tensor), -1).multinomial(2, generator=torch.Generator().manual_seed(0))
            tensor[:, :experts] = torch.full((len(tensor), experts), -1.0).scatter(1, chosen, 1.0)
        elif re.search(r"\.(o|out|down)_proj", name):
            tensor *= 0.25
            tensor[..., :experts, :] = 0
        elif name.endswith("mlp.gate.weight"):
            tensor *= 0.25
            tensor[:, :experts] += 3 * torch.eye(experts)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def relative_errors(found, expected):
    """By norm. A gradient with one value per head may cancel to nearly nothing, so those of all layers count as one."""
    squares = defaultdict(lambda: torch.zeros(2))
    for name, wanted in expected.items():
        key = name.rpartition(".")[2] if name.endswith(("A_log", "dt_bias")) else name
        squares[key] += torch.stack([(found[name] - wanted).square().sum(), wanted.square().sum()])
    return {key: float(error / size) ** 0.5 for key, (error, size) in squares.items()}


@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe"])
def test_one_update(tmp_path, record_property, family, precision):
    import slimecp.trainer  # noqa: F401  forked ranks inherit it
    from harness import oracle
    from harness.training import random_sequences, trainer_config

    folder = steady_checkpoint(tmp_path, family)
    flags = (
        *oracle.FLAGS,
        precision,
        "--calculate-per-token-loss",
        "--gdn-backend",
        "triton",
        "--max-tokens-per-gpu",
        4096,
    )
    config = replace(trainer_config(folder, *flags, reference=folder, batch=len(SHAPES)), device=DEVICE)
    sequences = random_sequences(shapes=SHAPES)
    backend = "nccl" if ON_GPU else "gloo"
    [(step, found)] = run_ranks(1, gradients, config, sequences, start_method=START_METHOD, backend=backend)
    expected = oracle.grpo(folder, folder, [sequences], per_token=True)
    assert found.keys() == expected.gradients.keys()
    idle = [name for name, wanted in expected.gradients.items() if not wanted.any()]
    assert len(idle) == (4 * 3 * 3 if "moe" in family else 0)  # layers x experts x matrices
    assert not [name for name in idle if found[name].any()]
    errors = relative_errors(found, {name: wanted for name, wanted in expected.gradients.items() if wanted.any()})
    worst = max(errors, key=errors.get)
    record_property("gradient norm", f"{step['train/grad_norm']:.4f} for {expected.grad_norms[0]:.4f}")
    record_property("largest error", f"{errors[worst]:.1e} in {worst}")
    loss_error, norm_error, tensor_error = TOLERANCES[precision]
    assert step["train/loss"] == pytest.approx(expected.losses[0], abs=loss_error)
    assert step["train/grad_norm"] == pytest.approx(expected.grad_norms[0], rel=norm_error)
    assert not {name: error for name, error in errors.items() if not error <= tensor_error}


def test_one_update_of_the_mtp_head(tmp_path, record_property):
    import slimecp.trainer  # noqa: F401  forked ranks inherit it
    from harness import mtp_oracle, oracle
    from harness.training import random_sequences, trainer_config

    folder = steady_checkpoint(tmp_path, "qwen3_5_text", mtp=True)
    flags = (*oracle.FLAGS, "--bf16", "--gdn-backend", "triton", "--max-tokens-per-gpu", 4096)
    config = trainer_config(folder, *flags, "--mtp-num-layers", 1, "--enable-mtp-training", batch=len(SHAPES))
    sequences, options = random_sequences(shapes=SHAPES), {"backend": "nccl" if ON_GPU else "gloo"}
    [(step, found)] = run_ranks(
        1, gradients, replace(config, device=DEVICE), sequences, start_method=START_METHOD, **options
    )
    expected, _, _ = mtp_oracle.step(folder, sequences)
    errors = relative_errors(found, expected.gradients)
    worst = max(errors, key=errors.get)
    record_property("largest error", f"{errors[worst]:.1e} in {worst}")
    loss_error, norm_error, tensor_error = TOLERANCES["--bf16"]
    assert step["train/mtp_loss"] == pytest.approx(expected.losses[0], rel=loss_error)
    assert step["train/mtp_grad_norm"] == pytest.approx(expected.grad_norms[0], rel=norm_error)
    assert not {name: error for name, error in errors.items() if not error <= tensor_error}
