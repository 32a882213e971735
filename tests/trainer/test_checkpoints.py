"""Saving and resuming: exactness, other layouts, retention and damage."""

import errno
import io
import re
import shutil
import time
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint import FileSystemWriter

from harness import oracle
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.errors import JobError, UsageError
from slimecp.trainer import Trainer
from slimecp.weights.checkpoint_folder import LATEST_FILE, read_manifest, saved_ids
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.dcp_load import read_tiles
from slimecp.weights.start import find_start

FLAGS = (*oracle.FLAGS, "--lr", 0.005, "--lr-decay-style", "cosine", "--num-rollout", 4, "--ref-update-interval", 3)


def config_for(model, folder, *flags):
    return trainer_config(
        model, *FLAGS, "--load", folder, "--save", folder, "--save-interval", 1, *flags, batch=2, steps=2
    )


def train_until(config, stop):
    """Goes on from whatever was saved, and saves after every rollout."""

    def work():
        first, trainer, rates = find_start(config).first_rollout_id, Trainer(config), []
        for rollout_id in range(first, stop):
            sequences = random_sequences(rollout_id, [(3, 9), (4, 2), (2, 12), (7, 7)])
            rates += [step["train/lr-pg_0"] for step in train_rollout(trainer, config, sequences, rollout_id).steps]
            trainer.save(rollout_id, weight_version=10 + rollout_id)
        trainer.wait_for_save()
        state = [value.clone() for owned in trainer._optimizer.owned_ranges() for value in owned.state.values()]
        return rates, dict(trainer.named_weights()), state

    return run_ranks(config.world_size, work, timeout=90)[0]


@pytest.mark.parametrize(
    "flags", [("--async-save",), ("--bf16", "--use-precision-aware-optimizer")], ids=["fp32", "bf16"]
)
def test_a_restart_changes_no_bit(checkpoint, tmp_path, flags):
    whole, halves = (config_for(checkpoint("qwen3_5"), tmp_path / n, *layout_flags(cp=2), *flags) for n in "ab")
    rates, weights, state = train_until(whole, 4)
    early_rates = train_until(halves, 2)[0]
    late_rates, resumed_weights, resumed_state = train_until(halves, 4)
    assert early_rates + late_rates == rates
    assert all(torch.equal(weights[name], resumed_weights[name]) for name in weights)
    assert all(torch.equal(*pair) for pair in zip(state, resumed_state, strict=True))


@pytest.mark.parametrize(
    ("family", "options", "layouts"),
    [
        ("qwen3_5_text", {"tie_word_embeddings": True}, [{"tp": 2, "pp": 2}, {"cp": 3}, {"pp": 2, "dp": 2}]),
        ("qwen3_next", {}, [{"tp": 2, "ep": 2}, {"cp": 2}, {"tp": 2, "dp": 2, "ep": 4}]),
    ],
)
@pytest.mark.slow
def test_a_run_continues_under_other_layouts(checkpoint, tmp_path, family, options, layouts):
    model = checkpoint(family, **options)
    expected = train_until(config_for(model, tmp_path / "whole"), 4)[1]
    for layout, stop in zip(layouts, (1, 3, 4), strict=True):
        weights = train_until(config_for(model, tmp_path / "pieces", *layout_flags(**layout)), stop)[1]
    oracle.assert_same_update(model, weights, expected)


@pytest.fixture(scope="module")
def saved_run(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_until(config_for(checkpoint("llama"), folder, "--keep-last-checkpoints", 2), 3)
    return folder


@pytest.fixture
def run(saved_run, tmp_path):
    return shutil.copytree(saved_run, tmp_path / "run")


def test_only_the_last_checkpoints_are_kept(run):
    assert sorted(path.name for path in run.iterdir()) == ["iter_0000001", "iter_0000002", LATEST_FILE]


def test_a_damaged_checkpoint_is_named_and_a_rollback_keeps_it(checkpoint, run):
    config = config_for(checkpoint("llama"), run)
    next((run / "iter_0000002").glob("*.distcp")).write_bytes(b"cut short")
    with pytest.raises(UsageError, match=r"iter_0000002 is damaged .*has 9 bytes"):
        find_start(config)
    (run / LATEST_FILE).write_text("1\n")
    train_until(config, 3)
    assert find_start(config).first_rollout_id == 3
    assert (run / "iter_0000002.replaced-1").is_dir()


@pytest.mark.parametrize("key", ["model/model.norm.weight", "optimizer/exp_avg_sq/lm_head.weight"])
def test_a_flipped_bit_in_a_tensor_names_its_file(checkpoint, run, key):
    tensor = read_metadata(run / "iter_0000002")[key]
    chunk = next(tensor.tiles(1)).chunk
    content = bytearray(chunk.path.read_bytes())
    values = torch.load(io.BytesIO(content[chunk.offset :][: chunk.size])).numpy().tobytes()
    content[content.index(values, chunk.offset) + len(values) // 2] ^= 1
    chunk.path.write_bytes(content)
    with pytest.raises(UsageError, match=rf"{chunk.path} is damaged .* checksum"):
        train_until(config_for(checkpoint("llama"), run), 4)


def test_no_flipped_bit_of_a_chunk_changes_what_is_read(run):
    tensor = read_metadata(run / "iter_0000002")["model/model.norm.weight"]
    (tile,) = tensor.tiles(tensor.shape[0])
    expected, found = torch.empty(2, *tensor.shape)
    read_tiles([tile], expected)
    stored, refused = tile.chunk.path.read_bytes()[tile.chunk.offset :][: tile.chunk.size], 0
    for position in range(0, len(stored), 3):
        path = run / f"flipped-{position}"
        path.write_bytes(flipped(stored, position))
        try:
            read_tiles([replace(tile, chunk=replace(tile.chunk, path=path, offset=0))], found)
        except UsageError:
            refused += 1
        else:
            assert torch.equal(found, expected), position
    assert refused >= expected.nbytes // 3


@pytest.mark.parametrize("name", [".metadata", "metadata.json", "slimecp.json"])
def test_a_flipped_bit_in_an_index_names_its_file(run, name):
    path = run / "iter_0000002" / name
    content = path.read_bytes()
    for position in range(0, len(content), max(1, len(content) // 200)):
        path.write_bytes(flipped(content, position))
        with pytest.raises(UsageError, match=re.escape(name)):
            read_manifest(path.parent)


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1 << position % 7]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("flags", "first", "data_after", "version"),
    [
        ((), 3, 2, 12),
        (("--start-rollout-id", 0, "--no-load-optim"), 0, -1, 0),
        (("--start-rollout-id", 2), 2, 1, 12),
        (("--start-rollout-id", 50), 50, 2, 12),
    ],
)
def test_where_the_data_and_the_weight_version_go_on(checkpoint, run, flags, first, data_after, version):
    start = find_start(config_for(checkpoint("llama"), run, *flags))
    assert (start.first_rollout_id, start.data_rollout_id, start.weight_version) == (first, data_after, version)


def test_a_failed_save_leaves_the_last_checkpoint_in_charge(checkpoint, run):
    config = config_for(checkpoint("llama"), run, *layout_flags(cp=2), "--async-save")
    full_disk = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=full_disk), pytest.raises(JobError, match=r"iter_0000003.*No space left"):
        train_until(config, 4)
    assert find_start(config).first_rollout_id == 3
    assert not list(run.glob("*.partial"))
    train_until(config, 4)
    assert saved_ids(run) == [1, 2, 3]


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_a_partial_checkpoint_goes_only_once_the_slower_rank_has_written(checkpoint, run, failing_rank):
    config = config_for(checkpoint("llama"), run, *layout_flags(cp=2), "--async-save")
    write = FileSystemWriter.write_data

    def fail_or_lag(writer, *args):
        if torch.distributed.get_rank() == failing_rank:
            raise OSError(errno.ENOSPC, "No space left on device")
        time.sleep(0.5)
        (run / f"still-there-{writer.path.is_dir()}").touch()
        return write(writer, *args)

    with mock.patch.object(FileSystemWriter, "write_data", fail_or_lag), pytest.raises(JobError, match="No space left"):
        train_until(config, 4)
    assert (run / "still-there-True").exists() and not list(run.glob("*.partial"))


def test_all_ranks_can_still_save_after_a_failed_export(checkpoint, tmp_path):
    config = config_for(checkpoint("llama"), tmp_path / "run", *layout_flags(tp=2))
    (tmp_path / "file").touch()

    def work():
        trainer = Trainer(config)
        with pytest.raises(JobError, match="cannot export") if torch.distributed.get_rank() == 0 else nullcontext():
            trainer.save_hf(str(tmp_path / "file/model"))
        trainer.save(0)

    run_ranks(2, work, timeout=90)
    assert saved_ids(tmp_path / "run") == [0]


def test_a_fresh_run_may_not_save_over_another(checkpoint, run):
    with pytest.raises(UsageError, match="already holds the checkpoint iter_0000002; resume it with --load"):
        find_start(trainer_config(checkpoint("llama"), "--save", run, "--save-interval", 1))


def test_missing_optimizer_state_must_be_acknowledged(checkpoint, tmp_path):
    model = checkpoint("llama")
    weights = train_until(config_for(model, tmp_path, "--no-save-optim"), 1)[1]
    with pytest.raises(UsageError, match="add --no-load-optim"):
        find_start(config_for(model, tmp_path))
    loaded = train_until(config_for(model, tmp_path, "--no-load-optim"), 1)[1]
    assert all(torch.equal(weights[name], loaded[name]) for name in weights)
