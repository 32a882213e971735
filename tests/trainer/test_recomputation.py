"""What backward repeats, counted on the real trainer, and that no choice of it changes a gradient."""

import logging
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch._dynamo  # a dispatch mode imports it, and forked ranks would each do so again
from torch.utils._python_dispatch import TorchDispatchMode

from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.planner.estimate import GIB, Estimator
from slimecp.planner.recomputation import USABLE
from slimecp.planner.workload import Workload
from slimecp.trainer import Trainer, recomputation

FULL, AUTO = ("--recompute-granularity", "full"), ("--recompute-granularity", "auto")
NO_ROOM = ("--gpu-memory-gib", 1e-6)
ONE_MICRO_BATCH = ("--max-tokens-per-gpu", 1000)


class Counts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.counts[name] += 1
        if name in ("mm", "addmm", "addmm_", "_grouped_mm"):
            left, right = args[1:3] if "add" in name else args[:2]
            self.counts["flops"] += 2 * left.numel() * right.shape[-1]
        return operator(*args, **(kwargs or {}))


def one_step(config):
    trainer, plans, said = Trainer(config), [], []
    choose = recomputation.chosen_runs

    def noting(*args):
        plans.append(choose(*args))
        return plans[-1]

    with (
        Counts() as mode,
        mock.patch.object(recomputation, "chosen_runs", noting),
        mock.patch.object(logging.getLogger(recomputation.__name__), "info", lambda text, *_: said.append(text)),
    ):
        train_rollout(trainer, config, random_sequences())
    gradients = [parameter.main_grad.clone() for parameter in trainer._model.parameters()]
    return mode.counts, gradients, plans, said, trainer._passes.recomputation.repeated_flops


def run(folder, *flags):
    config = trainer_config(folder, *flags)
    return run_ranks(config.world_size, one_step, config, timeout=120)


def card_with_room(folder, flags, part, tokens):
    """A card on which the largest micro-batch has room for that part of what recomputation would drop."""
    config, work = trainer_config(folder, *flags, *AUTO), Workload(tokens, tokens)
    least, most = (Estimator(config, size).stages(config, work)[0].phases["backward"].tensors for size in (0, GIB))
    return "--gpu-memory-gib", (least + part * (most - least)) / USABLE / GIB


def assert_same_gradients(ranks, expected):
    for (_, gradients, *_), (_, wanted, *_) in zip(ranks, expected, strict=True):
        torch.testing.assert_close(gradients, wanted, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_each_setting_repeats_what_it_says(checkpoint, family):
    folder, attention = checkpoint(family), "_scaled_dot_product_flash_attention_for_cpu"
    settings = {
        "none": (),
        "full": FULL,
        "runs of two": (*FULL, "--recompute-num-layers", 2),
        "auto": AUTO,
        "auto, some room": (*AUTO, *card_with_room(folder, ONE_MICRO_BATCH, 0.3, 397)),
        "no room": (*FULL, *NO_ROOM),
    }
    results = {name: run(folder, *ONE_MICRO_BATCH, *flags) for name, flags in settings.items()}
    counts = {name: ranks[0][0] for name, ranks in results.items()}
    for name, ranks in results.items():
        assert_same_gradients(ranks, results["none"])
        *_, said, planned = ranks[0]
        assert len(said) == (name == "no room")
        assert counts[name][attention] == counts["none"][attention] * (1 + (name == "no room"))
        assert counts[name]["topk"] == counts["none"]["topk"] * (1 + (name == "no room"))
        if family == "qwen3" and name != "no room":  # all that its layers then repeat is matrix products
            assert counts[name]["flops"] - counts["none"]["flops"] == pytest.approx(planned)
    order = ("auto", "auto, some room", "full", "runs of two")
    assert counts["none"]["flops"] == counts["auto"]["flops"]
    assert all(counts[less]["flops"] < counts[more]["flops"] for less, more in pairwise(order))


@pytest.mark.parametrize("layout", [{"tp": 2, "dp": 2, "ep": 4}, {"pp": 2, "cp": 2, "ep": 2}], ids=["DP", "PP"])
@pytest.mark.slow
def test_smaller_micro_batches_keep_more_and_ranks_stay_in_step(checkpoint, layout):
    folder, flags = checkpoint("qwen3_5_moe"), (*layout_flags(**layout), "--max-tokens-per-gpu", 35)
    ranks = run(folder, *flags, *AUTO, *card_with_room(folder, flags, 0.4, 130))
    plans = [each[2] for each in ranks]
    assert plans[0] == plans[1]
    assert len(set(plans[0])) > 1
    assert any(any(run.kept) for runs in plans[0] for run in runs)
    assert_same_gradients(ranks, run(folder, *flags))


def test_a_pack_without_a_plan_follows_the_flags(checkpoint):
    def unplanned(config):
        with mock.patch.object(recomputation.Recomputation, "plan", lambda _, batches: [()] * len(batches)):
            return one_step(config)

    config = trainer_config(checkpoint("qwen3"), *FULL)
    tight = replace(config, cluster=replace(config.cluster, gpu_memory_gib=1e-6))
    assert run_ranks(1, unplanned, config)[0][0]["flops"] == run_ranks(1, one_step, tight)[0][0]["flops"]
