import json
import shutil

import pytest
import torch

from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.cli import main
from slimecp.config.architecture import read_architecture
from slimecp.errors import JobError, UsageError
from slimecp.trainer import Trainer
from slimecp.weights.hf_export import export_hf
from slimecp.weights.start import find_source
from tests.weights.folders import (
    INDEX,
    as_released,
    assert_same_bits,
    read_tensors,
    rewritten,
    with_fused_experts,
    with_separate_experts,
)

TIED = {"tie_word_embeddings": True}


def with_stored_head(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


@pytest.mark.parametrize(
    ("family", "options", "change", "layout"),
    [
        ("qwen3_5", {}, dict, {"tp": 2, "pp": 2}),
        ("qwen3_5_text", TIED, dict, {"pp": 2}),
        ("qwen3_5_moe", {}, with_fused_experts, {"tp": 2, "ep": 2}),
        ("qwen3_5_moe", {}, with_separate_experts, {"dp": 2, "ep": 2}),
        ("qwen3_next", {}, with_separate_experts, {"tp": 2, "ep": 2}),
        ("llama", TIED, with_stored_head, {"pp": 2}),
        ("qwen2", {}, dict, {"tp": 2}),
        ("qwen3", {}, dict, {}),
        ("qwen3_moe", {}, with_fused_experts, {"pp": 2}),
        ("retnet", {"share_decoder_input_output_embed": True}, dict, {"tp": 2}),
    ],
)
def test_load_then_export_returns_every_tensor_bit_for_bit(checkpoint, tmp_path, family, options, change, layout):
    origin = rewritten(checkpoint(family, **options), tmp_path / "origin", lambda t: as_released(change(t)), shards=3)
    expected = read_tensors(origin)
    assert all(not torch.equal(t, t.bfloat16().float()) for name, t in expected.items() if name.endswith("A_log"))
    config = trainer_config(origin, "--bf16", "--save", tmp_path / "run", "--save-interval", 1, *layout_flags(**layout))

    def load_and_save():
        trainer = Trainer(config)
        trainer.save_hf(str(tmp_path / "live"))
        trainer.save(0)

    run_ranks(config.world_size, load_and_save)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "offline")]) == 0

    tokens = torch.arange(9)[None]
    for folder in (tmp_path / "live", tmp_path / "offline"):
        assert_same_bits(read_tensors(folder), expected)
        assert {path.name for path in folder.iterdir()} == {path.name for path in origin.iterdir()}
        assert json.loads((folder / INDEX).read_text())["weight_map"].keys() == expected.keys()
    assert torch.equal(load_reference(tmp_path / "live")(tokens).logits, load_reference(origin)(tokens).logits)


@pytest.fixture(scope="module")
def job(checkpoint, tmp_path_factory):
    """Two rollouts in fp32 from a bf16 model, each saved and exported by the trainer."""
    folder = tmp_path_factory.mktemp("job")
    origin = rewritten(checkpoint("qwen3_5", dtype=torch.bfloat16), folder / "origin", shards=2)
    config = trainer_config(origin, "--save", folder / "run", "--save-interval", 1, "--lr", 1e-2, *layout_flags(dp=2))

    def train():
        trainer = Trainer(config)
        for rollout_id in range(2):
            train_rollout(trainer, config, random_sequences(rollout_id), rollout_id)
            trainer.save(rollout_id)
            trainer.save_hf(str(folder / f"live{rollout_id}"))
        trainer.save_hf(str(folder / "exact"), True)

    run_ranks(2, train)
    return folder


@pytest.mark.parametrize(("flags", "live"), [([], "live1"), (["--step", "0"], "live0"), (["--fp32"], "exact")])
def test_an_offline_export_equals_the_trainers(job, tmp_path, flags, live):
    assert main(["export", str(job / "run"), str(tmp_path), *flags]) == 0
    exported = read_tensors(tmp_path)
    assert_same_bits(exported, read_tensors(job / live))
    assert not torch.equal(exported["lm_head.weight"].bfloat16(), read_tensors(job / "origin")["lm_head.weight"])
    assert load_reference(tmp_path, "auto").lm_head.weight.dtype == exported["lm_head.weight"].dtype


@pytest.mark.parametrize("old_shards", [1, 3])
def test_no_weights_of_an_earlier_model_survive(job, tmp_path, capsys, old_shards):
    output = rewritten(job / "origin", tmp_path / "out", shards=old_shards)
    (output / "notes.txt").write_text("mine")
    assert main(["export", str(job / "run"), str(output)]) == 2
    assert "--force" in capsys.readouterr().err
    assert main(["export", str(job / "run"), str(output), "--force"]) == 0
    assert {path.name for path in output.iterdir()} == {"notes.txt", *(path.name for path in job.glob("origin/*"))}
    assert_same_bits(read_tensors(output), read_tensors(job / "live1"))


def test_an_export_that_fails_leaves_the_earlier_one_alone(job, tmp_path):
    output = shutil.copytree(job / "live0", tmp_path / "out")
    with pytest.raises(JobError, match="got no value for"):
        export_hf([("model.norm.weight", torch.ones(32))], job / "origin", output, read_architecture(job / "origin"))
    assert_same_bits(read_tensors(output), read_tensors(job / "live0"))
    assert not (output / ".partial").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["{job}/nowhere", "{out}"], "no such folder"),
        (["{job}", "{out}"], "holds no checkpoint"),
        (["{job}/origin", "{out}"], "already a Hugging Face folder"),
        (["{job}/run", "{out}", "--step", "7"], "holds no checkpoint iter_0000007"),
        (["{job}/run", "{job}/origin/config.json"], "is a file"),
        (["{job}/run", "{job}/origin", "--force"], "the model that the export copies from"),
        (["{job}/run", "{out}", "--hf-checkpoint", "{other}"], "self_attn.q_proj.weight is missing"),
    ],
)
def test_mistakes_exit_2_with_their_cause(job, checkpoint, tmp_path, capsys, words, message):
    names = {"job": job, "out": tmp_path / "out", "other": checkpoint("qwen3")}
    assert main(["export", *(word.format(**names) for word in words)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_moved_to_another_machine_asks_for_its_model(job, tmp_path, capsys):
    moved = shutil.copytree(job / "run" / "iter_0000001", tmp_path / "moved")
    model = (job / "origin").rename(tmp_path / "model")
    try:
        assert main(["export", str(moved), str(tmp_path / "out")]) == 2
        assert "give that model as --hf-checkpoint" in capsys.readouterr().err
        assert main(["export", str(moved), str(tmp_path / "out"), "--hf-checkpoint", str(model)]) == 0
    finally:
        model.rename(job / "origin")


@pytest.mark.parametrize("named", [".", "iter_0000001"])
def test_our_checkpoint_without_its_manifest_is_damaged_not_slimes(job, tmp_path, named):
    root = shutil.copytree(job / "run", tmp_path / "run")
    (root / "iter_0000001" / "slimecp.json").unlink()
    with pytest.raises(UsageError, match=r"is damaged .*slimecp\.json"):
        find_source(root / named)
