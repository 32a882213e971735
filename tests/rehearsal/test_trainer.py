"""One trainer rank goes through two iterations of each feature on the null GPU."""

from contextlib import ExitStack
from dataclasses import fields
from functools import cache
from importlib import import_module
from unittest import mock

import pytest
import torch

from benchmarks.rehearsal import SIZES, launcher_config, trainer_row
from harness import null_gpu
from harness.null_gpu.models import add_hollow_weights
from harness.shapes import qwen35_shapes
from slimecp.cluster.placement import Bundle, NodeFacts, Slot
from slimecp.cluster.ranks import _environment
from slimecp.config import parse_config
from slimecp.losses.hooks import LossHooks
from slimecp.planner.communicators import Traffic, group_traffic
from tests.rehearsal import hooks
from tests.rehearsal.features import FEATURES, JOB, MODELS, OTHER_KERNELS, Feature


@pytest.fixture(scope="module")
def process_with():
    with ExitStack() as processes:

        @cache
        def started(card):
            process = processes.enter_context(null_gpu.Process(card=card, compile_kernels=False))
            process.call(_import_for_all)
            return process

        yield started


@pytest.fixture
def process(process_with):
    return process_with(Feature.card)


def _import_for_all():
    for name in (
        "harness.null_gpu.trainer_rehearsal",
        "slimecp.plugins.trainer_hooks",
        "flash_attn.cute.interface",
        "triton.experimental.gluon",
    ):
        import_module(name)


def _rehearse(feature, folder):
    from harness.null_gpu.trainer_rehearsal import rehearse_trainer

    model = add_hollow_weights(MODELS[feature.model](folder))
    (folder / "prompts.jsonl").touch()
    files = "--hf-checkpoint {model} --prompt-data {scratch}/prompts.jsonl"
    words = " ".join([JOB, files, feature.placement, feature.flags]).split()
    config = parse_config([word.format(model=model, scratch=folder) for word in words])
    result = rehearse_trainer(config, feature.rank)
    return result.faults, result.metrics, result.shared_tokens, hooks.called


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_feature(process_with, tmp_path, name):
    feature = FEATURES[name]
    faults, metrics, shared_tokens, _ = process_with(feature.card).call_in_fork(_rehearse, feature, tmp_path)
    assert not faults
    assert feature.metric in metrics
    assert not feature.file or any(tmp_path.glob(feature.file))
    assert shared_tokens or "--share-prefixes on" not in feature.flags


def _late_kernels(feature, folder):
    torch.cuda.set_per_process_memory_fraction = lambda _: None  # these models are too narrow for the plan to hold
    return [fault for fault in _rehearse(feature, folder)[0] if fault.startswith("compiled")]


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_KERNELS)
def test_the_start_up_check_runs_every_binary_that_trains(process, tmp_path, name):
    assert not process.call_in_fork(_late_kernels, OTHER_KERNELS[name], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "stage"), list(zip(SIZES, (0, 1), strict=True)))
def test_a_launchers_own_flags_at_eight_layers(process, tmp_path, size, stage):
    model = qwen35_shapes(tmp_path / "small", size, num_hidden_layers=8)
    smaller = f"--hf-checkpoint {model} --num-layers 8 --rollout-batch-size 2 --global-batch-size 16"
    row = process.call_in_fork(trainer_row, launcher_config(size, tmp_path, smaller.split()), stage)
    assert not row["faults"]
    assert row["GiB allocated"] > 0.85 * row["planned"]


@pytest.mark.slow
def test_every_hook_is_called_under_nccl(process, tmp_path):
    def flags(**names):
        return " ".join(f"--{flag.replace('_', '-')}-path {hooks.__name__}.{name}" for flag, name in names.items())

    with_policy_loss = flags(
        custom_megatron_init="at_start",
        custom_megatron_before_log_prob_hook="before_scoring",
        custom_megatron_before_train_step_hook="before_step",
        custom_advantage_function="advantages",
        rollout_data_postprocess="postprocess",
        custom_tis_function="mismatch",
        custom_pg_loss_reducer_function="reduce_policy_loss",
    )
    own_loss = "--loss-type custom_loss --context-parallel-size 1 --actor-num-nodes 1 --rollout-max-context-len 8192"
    jobs = (
        Feature(f"{with_policy_loss} --use-tis"),
        Feature(f"{flags(custom_loss_function='loss')} {own_loss} --rollout-max-response-len 8192", rank=4),
    )
    called = set()
    for number, job in enumerate(jobs):
        faults, _, _, names = process.call_in_fork(_rehearse, job, tmp_path / str(number))
        assert not faults
        called |= names
    assert called == {hook.name for hook in fields(LossHooks)}


def _rehearse_with_mistakes(folder):
    from slimecp.trainer import Trainer, assembly, communicators

    def wrong_traffic(config, stage):
        traffic = group_traffic(config, stage) | {"embd": Traffic.GATHERS}
        del traffic["dp_cp"]
        return traffic

    assembly.check_head_kernels = lambda *_: None
    communicators.group_traffic, offload, leaked = wrong_traffic, Trainer.offload, []
    with mock.patch.object(Trainer, "offload", lambda self: (offload(self), leaked.append(_device_bytes(50 << 20)))):
        return _rehearse(Feature(model="experts", flags="--expert-model-parallel-size 8"), folder)[0]


def _device_bytes(count):
    return torch.empty(count, dtype=torch.uint8, device="cuda")


@pytest.mark.slow
def test_the_rehearsal_finds_a_late_group_an_unused_one_a_leak_and_an_unchecked_kernel(process, tmp_path):
    faults = "\n".join(process.call_in_fork(_rehearse_with_mistakes, tmp_path))
    assert "opened late: the rings of data_parallel_group_with_cp" in faults
    assert "never used: the rings of embedding_group" in faults
    assert "offloaded: " in faults
    assert "compiled after the start-up check: head_bwd_kernel" in faults


@pytest.mark.parametrize(("flags", "setting"), [("--colocate", None), ("--rollout-num-gpus 8", "0")])
def test_only_a_job_that_broadcasts_takes_the_engines_nccl_allocator(tmp_path, monkeypatch, flags, setting):
    monkeypatch.delenv("NCCL_CUMEM_ENABLE", raising=False)
    config = parse_config(f"{JOB} {flags} --hf-checkpoint {MODELS['dense'](tmp_path)}".split(), "plan")
    slot = Slot(Bundle(0, 1, None, NodeFacts("127.0.0.1", ("0",), 2), "127.0.0.1"), 0)
    assert _environment(config, 0, slot, [slot]).get("NCCL_CUMEM_ENABLE") == setting
