"""Shards gathered by the bucket are the checkpoint's tensors, whatever the layout and the bucket's size."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import transformers

from harness.models import tiny_checkpoint
from harness.ranks import run_ranks
from harness.shards import empty_shards
from harness.training import layout_flags, trainer_config
from slimecp.blocks.model_table import weight_table
from slimecp.blocks.table import Entry, HfTensor, Split
from slimecp.weights import rounds
from slimecp.weights.hf_load import load_hf_weights
from slimecp.weights.shards import Gathering, WeightGatherer
from slimecp.weights.transforms import FuseExperts, Transform


@pytest.mark.parametrize(
    ("kind", "layout", "node_width"),
    [
        ("qwen3_5_moe", {}, 1),
        ("qwen3_5_moe", {"tp": 2, "dp": 2, "ep": 4}, 1),
        ("qwen3_5_moe", {"pp": 2, "dp": 2, "ep": 2}, 1),
        ("qwen3_5_text", {"tp": 2, "pp": 2, "cp": 2}, 4),
        ("qwen3_5_text", {"pp": 2, "cp": 2}, 1),
    ],
    ids=str,
)
def test_every_tensor_arrives_whole_and_once(tmp_path, monkeypatch, kind, layout, node_width):
    monkeypatch.setattr(rounds, "_SMALLEST_SLOT", 1)
    folder = tiny_checkpoint(tmp_path, kind)
    config = trainer_config(folder, *layout_flags(**layout))
    table = weight_table(config.architecture, config.parallel.tensor_model_parallel_size)
    # transformers holds experts fused, as SGLang takes them.
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    if config.architecture.tied_embeddings:
        del expected["lm_head.weight"]

    def gather():
        shards = empty_shards(config, table, dist.get_rank())
        load_hf_weights(folder, config.architecture, table, shards)
        gatherer = WeightGatherer(table, shards, torch.device("cpu"), node_width)
        wanted = [Gathering(1 << 30, (FuseExperts(),)), Gathering(100_000, (FuseExperts(),), on_every_rank=False)]
        return [list(gatherer.named_tensors(None, each)) for each in wanted]

    for rank, (everywhere, on_first) in enumerate(run_ranks(config.world_size, gather)):
        assert bool(on_first) == (rank == 0)
        for tensors in filter(None, (everywhere, on_first)):
            assert sorted(name for name, _ in tensors) == sorted(expected)
            assert all(torch.equal(tensor, expected[name]) for name, tensor in tensors)


class Quantise(Transform):
    """Each matrix of experts becomes signs of one byte, and a float32 scale for each row."""

    def outputs(self, entry, dtype):
        if entry.split is not Split.EXPERTS:
            return [(entry, dtype)]
        scales = (HfTensor(f"{tensor.name}_scale", (*tensor.shape[:-1], 1)) for tensor in entry.tensors)
        parts = Entry.stacking("", entry.split, *scales).parts
        return [(entry, torch.int8), (replace(entry, parts=parts), torch.float32)]

    def apply(self, entry, matrix, stand_ins):
        return [matrix.sign().char(), matrix.abs().amax(1, True)] if entry.split is Split.EXPERTS else [matrix]


@pytest.mark.parametrize("layout", [{}, {"pp": 2, "dp": 2, "ep": 2}], ids=str)
def test_transforms_apply_in_order_and_may_add_tensors_and_change_dtypes(checkpoint, layout):
    folder = checkpoint("qwen3_5_moe")
    config = trainer_config(folder, *layout_flags(**layout))
    table = weight_table(config.architecture)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    for name in [name for name in expected if ".experts." in name]:
        expected |= {name: expected[name].sign().char(), f"{name}_scale": expected[name].abs().amax(-1, True)}

    def gather():
        shards = empty_shards(config, table, dist.get_rank())
        load_hf_weights(folder, config.architecture, table, shards)
        wanted = Gathering(100_000, (FuseExperts(), Quantise()))
        return dict(WeightGatherer(table, shards, torch.device("cpu")).named_tensors(None, wanted))

    for tensors in run_ranks(config.world_size, gather):
        torch.testing.assert_close(tensors, dict(expected), rtol=0, atol=0)
