"""Routing replay, against transformers with its routers' choice replaced."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness import oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.batch import ROUTED_EXPERTS
from slimecp.trainer import Trainer

LAYERS, EXPERTS, TOP_K = 4, 8, 2
SHAPES = [(5, 20), (30, 1), (1, 1), (3, 9), (1, 2), (13, 27), (9, 4), (2, 12)]
STEPS = [random_sequences(0, SHAPES), random_sequences(1, SHAPES)]


def random_experts(tokens):
    random = np.random.default_rng(tokens)
    return random.random((len(tokens), LAYERS, EXPERTS)).argsort()[..., :TOP_K].astype(np.uint8)


class ForcedRouters:
    """The actor uses `given(tokens)`, or with None what it chose when it first saw them. Notes what it would choose."""

    def __init__(self, folder, given):
        self.folder, self.given, self.used, self.own = folder, given, {}, {}

    def load(self, folder):
        model = load_reference(folder)
        if folder == self.folder:  # the reference model routes freely
            model.register_forward_pre_hook(self.note_tokens, with_kwargs=True)
            routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
            for layer, router in enumerate(routers):
                router.forward = functools.partial(self.route, router, layer)
        return model

    def note_tokens(self, model, args, kwargs):
        self.tokens = tuple(kwargs["input_ids"][0].tolist())

    def route(self, router, layer, hidden):
        logits = F.linear(hidden.flatten(0, -2), router.weight)
        self.own[self.tokens, layer] = own = logits.topk(TOP_K).indices
        first = torch.from_numpy(self.given(self.tokens)[:, layer]).long() if self.given else own
        chosen = self.used.setdefault((self.tokens, layer), first)
        return logits, logits.gather(1, chosen).softmax(1), chosen

    def mismatch(self, step):
        """[tokens before each sequence's last trained one, layers], as of its last pass."""
        rows = []
        for each in (each for each in step if each.loss_mask.any()):
            keys = [(tuple(each.tokens.tolist()), layer) for layer in range(LAYERS)]
            differs = torch.stack([(self.own[k].sort()[0] != self.used[k].sort()[0]).any(1) for k in keys], 1)
            rows.append(differs[: each.prompt_length + each.loss_mask.nonzero()[0][-1]])
        return torch.cat(rows)


@functools.cache
def expected(folder, reference, given):
    routers = ForcedRouters(folder, given)
    with mock.patch.object(oracle, "load_reference", routers.load):
        return oracle.grpo(folder, reference, STEPS), [routers.mismatch(step) for step in STEPS]


@pytest.mark.parametrize(
    ("given", "layout", "flags"),
    [
        (random_experts, {"cp": 2, "ep": 2}, "--use-rollout-routing-replay --recompute-granularity full"),
        (random_experts, {"tp": 2, "pp": 2}, "--use-rollout-routing-replay"),
        (None, {"tp": 2, "dp": 2, "ep": 4}, "--use-routing-replay --recompute-granularity full"),
    ],
    ids=["engine's, cp2 ep2", "engine's, tp2 pp2", "old policy's, tp2 dp2 ep4"],
)
def test_an_update_uses_the_replayed_experts_and_counts_where_they_differ(checkpoint, given, layout, flags):
    folder, reference = checkpoint("qwen3_5_moe"), checkpoint("qwen3_5_moe", seed=1)
    words = (*oracle.FLAGS, "--load", folder, *layout_flags(**layout), *flags.split())
    config = trainer_config(folder, *words, reference=reference, steps=2)
    sequences = STEPS[0] + STEPS[1]
    if given:
        sequences = [each.with_columns({ROUTED_EXPERTS: given(each.tokens.tolist())}) for each in sequences]

    def update():
        trainer = Trainer(config)
        return train_rollout(trainer, config, sequences).steps, dict(trainer.named_weights())

    steps, weights = run_ranks(config.world_size, update, timeout=120)[0]
    wanted, mismatches = expected(folder, reference, given)
    assert [step["train/grad_norm"] for step in steps] == pytest.approx(wanted.grad_norms, rel=2e-4)
    oracle.assert_same_update(folder, weights, wanted.weights)
    assert mismatches[1].any()
    for step, differs in zip(steps, mismatches, strict=True):
        assert step["train/routing_mismatch"] == pytest.approx(differs.any(1).double().mean().item())
        assert step["train/routing_mismatch_per_layer"] == pytest.approx(differs.double().mean().item())
