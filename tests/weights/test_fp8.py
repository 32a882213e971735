"""FP8 checkpoints in and out, and the bytes that a sync gathers for FP8 engines."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from harness.fp8 import (
    FP8_SHAPES,
    WHOLE_BLOCKS,
    WITH_EXPERTS,
    as_released_in_fp8,
    block_codes,
    load_dequantised,
    same_bytes,
)
from harness.models import load_reference
from harness.oracle import text_weights
from harness.ranks import run_ranks
from harness.shards import empty_shards
from harness.training import layout_flags, trainer_config
from slimecp.blocks.model_table import weight_table
from slimecp.cli import main
from slimecp.engine.sync.buckets import into_buckets
from slimecp.errors import JobError, UsageError
from slimecp.trainer import Trainer
from slimecp.weights.fp8 import engine_format
from slimecp.weights.hf_load import load_hf_weights
from slimecp.weights.shards import Gathering, WeightGatherer
from slimecp.weights.transforms import engine_transforms
from tests.weights.folders import read_tensors, rewritten, with_fused_experts, with_separate_experts

CPU = torch.device("cpu")
BF16 = {"dtype": torch.bfloat16}


def released(checkpoint, folder, family="qwen3_5_moe", **options):
    shapes = WHOLE_BLOCKS if family == "qwen3_5" else WITH_EXPERTS
    plain = rewritten(checkpoint(family, **shapes, **BF16), folder / "plain", with_separate_experts)
    return as_released_in_fp8(plain, folder / "fp8", **options)


def assert_same_bytes(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not same_bytes(found[name], expected[name])] == []


def gathered_for_engines(config):
    """The buckets of a sync, and the dtypes in which the tensors crossed between the ranks."""
    table = weight_table(config.architecture, config.parallel.tensor_model_parallel_size)
    shards = empty_shards(config, table, dist.get_rank())
    load_hf_weights(config.model_dir, config.architecture, table, shards)
    fp8 = engine_format(config)
    wanted = Gathering(100_000, engine_transforms(config, fp8, CPU))
    gathered = list(WeightGatherer(table, shards, CPU).named_tensors(None, wanted))
    buckets = [bucket.tensors for bucket in into_buckets(fp8.for_engines(gathered), 100_000)]
    as_bytes = [[(name, each.view(torch.uint8), each.dtype) for name, each in bucket] for bucket in buckets]
    return as_bytes, {name: each.dtype for name, each in gathered}


@pytest.mark.parametrize(
    ("family", "layout", "options", "cut_into_blocks"),
    [
        ("qwen3_5_moe", {"tp": 2, "ep": 2}, {}, True),
        ("qwen3_next", {"tp": 2}, {"scale_dtype": torch.float32}, True),
        ("qwen3_5", {"pp": 2}, {"but": ["layers.0.mlp"]}, True),
        ("llama", {"tp": 4}, {}, False),
        ("deepseek_v3", {"cp": 2, "ep": 2}, {}, True),  # one of its matrices ends within a block
    ],
)
def test_a_sync_sends_a_released_checkpoints_own_bytes(checkpoint, tmp_path, family, layout, options, cut_into_blocks):
    if family == "llama":
        plain = checkpoint(family, hidden_size=128, intermediate_size=256, head_dim=64, num_hidden_layers=1, **BF16)
        folder = as_released_in_fp8(plain, tmp_path / "fp8")
    elif family == "deepseek_v3":
        folder = as_released_in_fp8(checkpoint(family, **FP8_SHAPES[family], **BF16), tmp_path / "fp8", torch.float32)
    else:
        folder = released(checkpoint, tmp_path, family, **options)
    config = trainer_config(folder, "--bf16", *layout_flags(**layout))
    buckets, crossed = run_ranks(config.world_size, gathered_for_engines, config)[0]

    stored = {name.replace(".language_model", ""): each for name, each in read_tensors(folder).items()}
    for name in [name for name in stored if ".experts.0.down_proj" in name and family == "qwen3_5_moe"]:
        stem, suffix = name.split("0.down_proj.weight")
        for fused, parts in ("gate_up", ("gate", "up")), ("down", ("down",)):
            experts = ([stored.pop(f"{stem}{n}.{part}_proj.weight{suffix}") for part in parts] for n in range(4))
            stored[f"{stem}{fused}_proj{suffix}"] = torch.stack([torch.cat(each) for each in experts])
    sent = {name: data.view(dtype) for bucket in buckets for name, data, dtype in bucket}
    expected = {name: each.to(sent[name].dtype) for name, each in stored.items() if "visual" not in name}
    assert_same_bytes(sent, expected)
    assert all((sent[name].itemsize == 1) == (stored[name].itemsize == 1) for name in sent)

    codes = [name for name, each in sent.items() if each.itemsize == 1]
    assert {crossed[name].itemsize for name in codes} == ({1} if cut_into_blocks else {2})
    for names in ([name for name, *_ in bucket] for bucket in buckets):
        assert all(names.index(f"{name}_scale_inv") > names.index(name) for name in names if name in codes)


def test_scales_are_never_sent_behind_unquantised_weights():
    with pytest.raises(JobError, match="without FP8 codes"):
        list(into_buckets([("w", torch.ones(128, 128)), ("w_scale_inv", torch.ones(1, 1))], 1))


def saved(config, *folders):
    trainer = Trainer(config)
    for folder in folders:
        trainer.save_hf(str(folder))
    trainer.save(0)
    return dict(trainer.named_weights())


def test_a_released_checkpoint_is_read_as_transformers_does_and_exported_as_it_came(checkpoint, tmp_path):
    origin = released(checkpoint, tmp_path)
    config = trainer_config(origin, "--bf16", "--save", tmp_path / "run", *layout_flags(tp=2, ep=2))
    weights = run_ranks(2, saved, config, tmp_path / "live")[0]
    expected = text_weights(load_dequantised(origin))
    assert all(torch.equal(each, expected[name].to(each.dtype)) for name, each in weights.items())

    for name, flags in ("offline", []), ("asked", ["--fp8"]), ("wide", ["--fp32"]):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / name), *flags]) == 0
    for name in "live", "offline", "asked":
        assert_same_bytes(read_tensors(tmp_path / name), read_tensors(origin))
    assert "quantization_config" not in json.loads((tmp_path / "wide/config.json").read_text())
    wide = text_weights(load_reference(tmp_path / "wide"))
    assert all(torch.equal(wide[name], each.float()) for name, each in weights.items())


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 4, "--target-modules", "all-linear")])
def test_export_quantises_a_plain_model_with_its_untrained_draft(checkpoint, tmp_path, flags):
    draft = {
        "mtp.fc.weight": torch.randn(128, 256),
        "mtp.layers.0.mlp.shared_expert.up_proj.weight": torch.randn(256, 128),
    }
    plain = checkpoint("qwen3_5_moe", **WITH_EXPERTS)
    origin = rewritten(plain, tmp_path / "origin", lambda tensors: with_fused_experts(tensors) | draft, shards=2)
    run_ranks(1, saved, trainer_config(origin, "--save", tmp_path / "run", *flags))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--fp8"]) == 0

    separate = rewritten(plain, tmp_path / "separate", lambda tensors: with_separate_experts(tensors) | draft)
    expected = as_released_in_fp8(separate, tmp_path / "expected", torch.float32)
    assert_same_bytes(read_tensors(tmp_path / "out"), read_tensors(expected))
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (tmp_path / "out", expected))
    for key, value in theirs["quantization_config"].items():
        found = ours["quantization_config"][key]
        assert set(found) >= set(value) if key == "modules_to_not_convert" else found == value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda codes: {}, "up_proj.weight has dtype F8_E4M3; quantised tensors must be FP8, with scale_inv"),
        (lambda codes: {"_scale_inv": block_codes(codes.T)[1]}, r"has scales F32 \[1, 2\], not one number for each"),
    ],
)
def test_codes_without_their_scales_are_refused(checkpoint, tmp_path, change, message):
    folder, name = released(checkpoint, tmp_path, "qwen3_5"), "model.language_model.layers.0.mlp.up_proj.weight"
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    del tensors[f"{name}_scale_inv"]
    tensors |= {name + suffix: each for suffix, each in change(tensors[name]).items()}
    save_file(tensors, folder / "model.safetensors")
    shape = trainer_config(folder).architecture
    with pytest.raises(UsageError, match=message):
        load_hf_weights(folder, shape, weight_table(shape), [])
