import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from harness.ranks import run_ranks
from harness.training import layout_flags, trainer_config
from slimecp.blocks.model_table import weight_table
from slimecp.cli import main
from slimecp.config.architecture import read_architecture
from slimecp.errors import UsageError
from slimecp.trainer import Trainer
from slimecp.weights.check import check_source
from slimecp.weights.start import Format, find_source, find_start
from tests.weights.folders import assert_same_bits, read_tensors
from tests.weights.megatron_checkpoints import write_slime_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

IGNORED = {
    "optimizer.state.exp_avg.embedding.word_embeddings.weight": torch.ones(4, 4),
    "chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.exp_avg": torch.ones(4),
    "mtp.layers.0.eh_proj.weight": torch.ones(32, 64),
}


def check(root, hf_folder):
    shape = read_architecture(hf_folder)
    check_source(find_source(root), shape, weight_table(shape))


@pytest.mark.parametrize(
    ("family", "options", "writer", "reader"),
    [
        ("qwen3_5", {}, {"tp": 2}, {"pp": 2}),
        ("qwen3_5_text", {"tie_word_embeddings": True}, {}, {"tp": 2}),
        ("qwen3_5_moe", {}, {"ep": 2}, {"tp": 2, "ep": 2}),
        ("qwen3_next", {}, {"tp": 2}, {"cp": 2, "ep": 2}),
        ("llama", {"tie_word_embeddings": True}, {"tp": 2}, {"pp": 2}),
        ("qwen2", {}, {}, {"tp": 2}),
        ("qwen3", {}, {"tp": 2}, {}),
        ("qwen3_moe", {}, {"ep": 2}, {"pp": 2}),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {"tp": 2}, {"cp": 2, "ep": 2}),
    ],
)
def test_what_megatron_wrote_loads_and_exports_bit_for_bit(checkpoint, tmp_path, family, options, writer, reader):
    trained, origin = checkpoint(family, seed=1, **options), checkpoint(family, **options)
    root = write_slime_checkpoint(trained, tmp_path / "torch_dist", extra=IGNORED, **writer)
    expected = read_tensors(trained) | {name: t for name, t in read_tensors(origin).items() if "visual" in name}

    config = trainer_config(origin, *layout_flags(**reader), reference=root)
    run_ranks(config.world_size, lambda: Trainer(config).save_hf(str(tmp_path / "loaded")))
    assert_same_bits(read_tensors(tmp_path / "loaded"), expected)

    assert main(["export", str(root), str(tmp_path / "exported"), "--hf-checkpoint", str(origin)]) == 0
    assert_same_bits(read_tensors(tmp_path / "exported"), expected)


@pytest.fixture(scope="module")
def hybrid(checkpoint):
    return checkpoint("qwen3_5_text")


@pytest.fixture(scope="module")
def written(hybrid, tmp_path_factory):
    return write_slime_checkpoint(hybrid, tmp_path_factory.mktemp("slime") / "torch_dist", tp=2)


@pytest.fixture
def root(written, tmp_path):
    return shutil.copytree(written, tmp_path / "torch_dist")


@pytest.fixture(scope="module")
def stored(written):
    """The checkpoint's tensors, as torch's own reader gives them."""
    metadata = dcp.FileSystemReader(written / "release").read_metadata().state_dict_metadata
    tensors = {key: torch.empty(item.size) for key, item in metadata.items() if hasattr(item, "size")}
    dcp.load(tensors, checkpoint_id=written / "release", no_dist=True)
    return tensors


def saved(tensors, folder):
    dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    return folder


QKV, A_LOG = "decoder.layers.3.self_attention.linear_qkv.weight", "decoder.layers.0.self_attention.linear_attn.A_log"
EMBEDDING = "embedding.word_embeddings.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QKV: None}, f"{QKV} is missing"),
        ({A_LOG: None}, f"{A_LOG} is missing"),
        ({"decoder.layers.4.mlp.linear_fc2.weight": torch.ones(32, 64)}, "layers.4.mlp.linear_fc2.weight is not part"),
        ({QKV: torch.ones(128, 32)}, rf"{QKV} has shape \[128, 32\], not \[192, 32\]"),
        ({QKV: torch.ones(192, 32, dtype=torch.float8_e4m3fn)}, f"{QKV} has dtype float8_e4m3fn; quantised"),
        ({EMBEDDING: torch.ones(256, 32)}, rf"{EMBEDDING} has shape \[256, 32\]"),
        ({EMBEDDING: torch.ones(32000, 32)}, rf"{EMBEDDING} has shape \[32000, 32\]"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(stored, hybrid, tmp_path, changes, message):
    tensors = {key: tensor for key, tensor in (stored | changes).items() if tensor is not None}
    with pytest.raises(UsageError, match=message):
        check(saved(tensors, tmp_path), hybrid)


def test_an_untied_checkpoint_is_refused_for_a_tied_model(root, checkpoint):
    with pytest.raises(UsageError, match=r"output_layer\.weight is not part"):
        check(root, checkpoint("qwen3_5_text", tie_word_embeddings=True))


def test_a_vision_language_wrapper_and_hugging_face_attention_are_understood(stored, hybrid, tmp_path):
    original = read_tensors(hybrid)
    tensors = {key: tensor for key, tensor in stored.items() if not key.startswith("decoder.layers.3.self_attention.")}
    for name, tensor in original.items():
        if name.startswith(("model.layers.3.self_attn.", "model.layers.3.input_layernorm.")):
            tensors[name.replace("model.layers.3.", "decoder.layers.3.self_attention.")] = tensor
    tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
    tensors["model.visual.pos_embed.weight"] = torch.ones(2, 2)
    tensors["language_model.decoder.final_layernorm._extra_state"] = torch.ones(1, dtype=torch.uint8)
    folder = saved(tensors, tmp_path / "iter_0000003")
    assert main(["export", str(folder), str(tmp_path / "out"), "--hf-checkpoint", str(hybrid)]) == 0
    assert_same_bits(read_tensors(tmp_path / "out"), original)


def test_a_tower_that_slime_trained_is_taken(checkpoint, stored, hybrid, tmp_path):
    origin, trained = checkpoint("qwen3_5"), read_tensors(checkpoint("qwen3_5", seed=1))
    tower = {name: tensor for name, tensor in trained.items() if "visual" in name}
    folder = saved({f"language_model.{key}": each for key, each in stored.items()} | tower, tmp_path / "iter_0000003")
    assert main(["export", str(folder), str(tmp_path / "out"), "--hf-checkpoint", str(origin)]) == 0
    exported = {name.replace(".language_model", ""): each for name, each in read_tensors(tmp_path / "out").items()}
    assert_same_bits(exported, read_tensors(hybrid) | tower)


def test_a_half_copied_checkpoint_names_the_file(root, hybrid):
    first, *_, last = sorted((root / "release").glob("*.distcp"))
    last.unlink()
    with pytest.raises(UsageError, match=f"{last.name} is missing"):
        check(root, hybrid)
    os.truncate(first, 1000)
    with pytest.raises(UsageError, match=f"{first.name} has 1000 of at least"):
        check(root, hybrid)
    os.truncate(root / "release" / ".metadata", 500)
    with pytest.raises(UsageError, match=r"cannot read \.metadata"):
        check(root, hybrid)


def test_a_zeroed_file_is_named_and_leaves_no_export(root, hybrid, tmp_path, capsys):
    damaged = max((root / "release").glob("*.distcp"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert main(["export", str(root), str(tmp_path / "out"), "--hf-checkpoint", str(hybrid)]) == 2
    assert f"{damaged} is damaged" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_in_a_checkpoint_run_nothing(root, hybrid, tmp_path):
    """Older Megatron keeps its own objects in `.metadata`, and the launcher's arguments in `common.pt`."""
    path = root / "release" / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.all_local_plans = [MakesFolder(tmp_path / "ran")]
    path.write_bytes(pickle.dumps(metadata))
    torch.save({"args": MakesFolder(tmp_path / "ran")}, root / "release" / "common.pt")
    assert main(["export", str(root), str(tmp_path / "out"), "--hf-checkpoint", str(hybrid)]) == 0
    assert not (tmp_path / "ran").exists()


def test_load_takes_the_weights_and_says_what_it_leaves(root, hybrid):
    start = find_start(trainer_config(hybrid, "--load", root))
    assert (start.actor.format, start.resumed, start.first_rollout_id) == (Format.SLIME, None, 0)
    assert any("optimizer" in notice for notice in start.notices)


def test_one_checkpoint_may_be_named_directly(root):
    assert find_source(root / "release") == find_source(root)


def test_megatrons_older_format_is_refused(tmp_path):
    (tmp_path / "iter_0000009" / "mp_rank_00").mkdir(parents=True)
    with pytest.raises(UsageError, match="only `torch_dist`"):
        find_source(tmp_path)


def test_exporting_needs_the_original_model(root, tmp_path, capsys):
    assert main(["export", str(root), str(tmp_path / "out")]) == 2
    assert "add --hf-checkpoint" in capsys.readouterr().err
