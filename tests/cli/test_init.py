import json
import math
import shutil

import pytest
import torch

from harness.models import SHAPES, load_reference
from harness.oracle import text_weights
from harness.retnet import write_config
from slimecp.blocks.model_table import weight_table
from slimecp.blocks.table import table_tensors
from slimecp.cli import main
from slimecp.config.architecture import read_architecture
from slimecp.data.tokenizer import load_tokenizer
from slimecp.weights import random_weights
from slimecp.weights.hf_folder import locate_tensors, read_headers
from tests.weights.folders import assert_same_bits, read_tensors


def init(origin, out, *flags):
    return main(["init", "--hf-checkpoint", str(origin), "--out", str(out), *map(str, flags)])


@pytest.mark.parametrize("family", SHAPES)
def test_the_familys_own_code_loads_an_untrained_model(checkpoint, tmp_path, family):
    assert init(checkpoint(family), tmp_path) == 0
    shape, written = read_architecture(tmp_path), read_tensors(tmp_path)
    locate_tensors(tmp_path, shape, table_tensors(weight_table(shape)))
    assert len(load_tokenizer(str(tmp_path))) == shape.vocab_size
    model = load_reference(tmp_path)
    loaded = text_weights(model) if family in ("kimi_linear", "minimax_m2") else model.state_dict()  # these rename
    written = {name.replace("backbone.", "model."): tensor for name, tensor in written.items()}  # as Nemotron loads
    assert all(torch.equal(loaded[name], tensor) for name, tensor in written.items() if ".experts." not in name)
    tokens = torch.arange(40)[None]
    logits = model(input_ids=tokens).logits[0].detach()
    assert 0.05 < logits.std() < 1.5  # a norm that starts at the wrong value would silence the model
    assert torch.nn.functional.cross_entropy(logits, tokens[0] + 1) == pytest.approx(math.log(shape.vocab_size), abs=1)


def test_retnet_starts_as_torchscale_does(checkpoint, tmp_path):
    assert init(write_config(tmp_path), tmp_path) == 0
    written, original = read_tensors(tmp_path), read_tensors(checkpoint("retnet"))
    for name in ("retnet_rel_pos.angle", "retnet_rel_pos.decay"):
        torch.testing.assert_close(written[name], original[name])
    bound = 2**-2.5 * math.sqrt(6 / 64)
    assert 0.95 * bound < written["layers.1.retention.k_proj.weight"].abs().max() <= bound
    assert not torch.equal(*(written[f"layers.{n}.retention.q_proj.weight"] for n in (0, 1)))


def test_large_models_go_in_pieces_and_files(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(random_weights, "_PIECE", 1000)
    monkeypatch.setattr(random_weights, "_FILE_BYTES", 30_000)
    sizes, write_values = [], random_weights.write_values
    monkeypatch.setattr(
        random_weights, "write_values", lambda parts, to: write_values((sizes.append(len(x)) or x for x in parts), to)
    )
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert init(checkpoint("qwen3_5_text"), tmp_path / name, "--seed", seed, "--dtype", "bfloat16") == 0
    assert max(sizes) == 1000
    assert len({stored.path for stored in read_headers(tmp_path / "a").values()}) > 3
    a, b, c = (read_tensors(tmp_path / name) for name in "abc")
    assert_same_bits(a, b)
    assert not torch.equal(a["lm_head.weight"], c["lm_head.weight"])
    assert (a["lm_head.weight"].dtype, a["model.layers.0.linear_attn.A_log"].dtype) == (torch.bfloat16, torch.float32)
    assert json.loads((tmp_path / "a/config.json").read_text())["dtype"] == "bfloat16"


def test_a_tokenizer_is_taken_from_another_model_if_it_fits(checkpoint, tmp_path, capsys):
    for name, vocab_size in (("small", 100), ("large", 300)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(
            json.dumps({"model_type": "retnet", "vocab_size": vocab_size} | SHAPES["retnet"])
        )
    assert init(tmp_path / "small", tmp_path / "out", "--tokenizer", checkpoint("qwen3")) == 2
    assert "263 tokens, but config.json's vocab_size is 100" in capsys.readouterr().err
    assert init(tmp_path / "large", tmp_path / "out") == 0
    assert "no tokenizer" in capsys.readouterr().out
    assert init(tmp_path / "large", tmp_path / "out", "--tokenizer", checkpoint("qwen3"), "--force") == 0
    assert len(load_tokenizer(str(tmp_path / "out"))) == 263


def test_weights_are_not_overwritten_unasked(checkpoint, tmp_path, capsys):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    assert init(folder, folder) == 2
    assert "add --force" in capsys.readouterr().err
    assert_same_bits(read_tensors(folder), read_tensors(checkpoint("qwen3")))
