"""LoRA against PEFT: one update, the export, and going on under another layout."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from harness import oracle
from harness.models import load_reference
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.cli import main
from slimecp.errors import UsageError
from slimecp.lora.check import check_stored_adapters
from slimecp.packing import pack_validation
from slimecp.trainer import Trainer
from slimecp.weights.check import check_start
from slimecp.weights.dcp_folder import read_metadata
from slimecp.weights.start import find_start

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "error:Found missing adapter keys")

RANK, ALPHA = 3, 6
LORA = ("--lora-rank", RANK, "--lora-alpha", ALPHA, "--target-modules", "all-linear")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP, SHARED = ([f"{parent}.{name}_proj" for name in ("gate", "up", "down")] for parent in ("mlp", "shared_expert"))
GDN = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SHAPES = [(5, 30), (70, 1), (3, 30), (1, 2)]


def with_adapter(folder, adapter, trainable=False):
    from peft import PeftModel

    return PeftModel.from_pretrained(load_reference(folder), adapter, is_trainable=trainable)


def random_adapter(folder, out, modules, parameters=None):
    """Written by PEFT. B is not zero, or A would get no gradient."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    options = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=modules, target_parameters=parameters)
    model = get_peft_model(load_reference(folder), options)
    for factor in factors_of(model).values():
        factor.normal_(std=0.1)
    model.save_pretrained(out)
    return out


def factors_of(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters() if "lora_" in name}


def assert_close(found, expected, start, tolerance=2e-3):
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        change = (wanted - start[name]).abs().max()
        assert change > 0, name
        assert (found[name] - wanted).abs().max() <= tolerance * change + 1e-7, name


def train(config, rollouts, out, sequences=None):
    """The last step's metrics, the validation loss afterwards, and the weights that a parked trainer sends."""
    trainer, sequences, metrics = Trainer(config), sequences or random_sequences(shapes=SHAPES), None
    for rollout_id in rollouts:
        metrics = train_rollout(trainer, config, sequences, rollout_id).steps[0]
    if config.checkpoint.save:
        trainer.save(rollouts[-1])
    trainer.save_hf(str(out))
    loss = trainer.validate(pack_validation(sequences, config))["eval/val_loss"]
    assert {hasattr(p, "main_grad") == (".adapter" in name) for name, p in trainer._model.named_parameters()} == {True}
    trainer.offload()
    return metrics, loss, dict(trainer.named_weights())


@pytest.mark.parametrize(
    ("family", "layout", "flags", "modules", "parameters"),
    [
        ("qwen3_5", {"tp": 2, "cp": 2, "sp": True}, (), ATTENTION + MLP + GDN, None),
        (
            "qwen3_5_moe",
            {"pp": 2, "dp": 2, "ep": 2},
            ("--recompute-granularity", "full"),
            ATTENTION + SHARED + GDN,
            EXPERTS,
        ),
        # Without sequence parallelism, and with two stages that have nothing to train.
        (
            "qwen3_next",
            {"pp": 4},
            ("--target-modules", "v_proj,q_proj", "*.0.linear_attn.in_proj_ba", "layers.3.*.experts.linear_fc2"),
            ["q_proj", "v_proj", "0.linear_attn.in_proj_ba"],
            ["3.mlp.experts.down_proj"],
        ),
        ("llama", {"tp": 4}, ("--exclude-modules", "k_proj,up_proj"), ["q_proj", "v_proj", "o_proj", *MLP[::2]], None),
    ],
    ids=["tp2-cp2", "experts-pp2-ep2", "few-targets-pp4", "tp4"],
)
def test_one_update_and_its_export_equal_pefts(checkpoint, tmp_path, family, layout, flags, modules, parameters):
    folder, out, sequences = checkpoint(family), tmp_path / "out", random_sequences(shapes=SHAPES)
    start = random_adapter(folder, tmp_path / "start", modules, parameters)
    flags = *oracle.FLAGS, *LORA, *flags, *layout_flags(**layout), "--lora-adapter-path", start
    config = trainer_config(folder, *flags, batch=len(SHAPES))
    metrics, loss, sent = run_ranks(config.world_size, train, config, [0], out)[0]

    model = with_adapter(folder, start, trainable=True)
    before = {name: factor.clone() for name, factor in factors_of(model).items()}
    with_adapter(folder, start).merge_and_unload().save_pretrained(tmp_path / "reference")
    expected = oracle.grpo(model, tmp_path / "reference", [sequences], frozen="^(?!.*lora_)")
    assert metrics["train/loss"] == pytest.approx(expected.losses[0], abs=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(expected.grad_norms[0], rel=1e-3)
    exported = with_adapter(folder, out / "adapter")
    assert_close(factors_of(exported), factors_of(model), before)

    with torch.no_grad():
        scores = [oracle.score(exported, each.tokens, each.response_length)[0][each.loss_mask] for each in sequences]
    assert loss == pytest.approx(-torch.cat(scores).mean().item(), abs=1e-5)
    merged = oracle.text_weights(exported.merge_and_unload())
    torch.testing.assert_close(oracle.text_weights(load_reference(out)), merged)
    torch.testing.assert_close(sent, merged)


@pytest.fixture(scope="module")
def saved(checkpoint, tmp_path_factory):
    """One step on two ranks, from our own starting values."""
    folder, root = checkpoint("qwen3_5_moe"), tmp_path_factory.mktemp("lora")
    flags = *oracle.FLAGS, *LORA, "--lora-type", "lora"
    saving = "--save", root / "run", "--save-interval", 1
    config = trainer_config(folder, *flags, *saving, *layout_flags(tp=2, ep=2, sp=True), batch=len(SHAPES))
    run_ranks(2, train, config, [0], root / "out")
    return folder, flags, root


def test_a_checkpoint_holds_only_adapters_and_resumes_under_another_layout(saved, tmp_path):
    folder, flags, root = saved
    keys = read_metadata(root / "run/iter_0000000")
    assert all(".lora_" in key for key in keys) and any(key.startswith("optimizer/") for key in keys)
    resumed = trainer_config(folder, *flags, "--load", root / "run", *layout_flags(cp=2), batch=len(SHAPES))
    run_ranks(2, train, resumed, [1], tmp_path / "resumed")
    run_ranks(1, train, trainer_config(folder, *flags, batch=len(SHAPES)), [0, 1], tmp_path / "whole")
    folders = tmp_path / "resumed", tmp_path / "whole", root / "out"
    found, expected, first = (load_file(each / "adapter/adapter_model.safetensors") for each in folders)
    assert_close(found, expected, first)


def test_exporting_the_checkpoint_gives_what_the_job_exported(saved, tmp_path):
    from peft import AutoPeftModelForCausalLM

    folder, _, root = saved
    assert main(["export", str(root / "run"), str(tmp_path)]) == 0
    for name in ("model.safetensors", "adapter/adapter_model.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / name), load_file(root / "out" / name))
    # As the class that config.json names, and as the text-only one.
    for model in (
        with_adapter(folder, tmp_path / "adapter"),
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        torch.testing.assert_close(
            oracle.text_weights(model.merge_and_unload()), oracle.text_weights(load_reference(tmp_path))
        )


def test_adapters_that_do_not_belong_are_refused_before_anything_starts(saved, checkpoint, tmp_path):
    folder, flags, root = saved

    def check(base, *words):
        config = trainer_config(base, *words)
        check_start(config, start := find_start(config))
        check_stored_adapters(config, start)

    def refusal(base, *words):
        with pytest.raises(UsageError) as raised:
            check(base, *words)
        return str(raised.value)

    moved = shutil.copytree(folder, tmp_path / "moved")
    for source in (("--load", root / "run"), ("--lora-adapter-path", root / "out")):
        check(moved, *flags, *source)
        assert "another base model" in refusal(checkpoint("qwen3_5_moe", seed=1), *flags, *source)
        assert "another base model" in refusal(root / "out", *flags, *source)  # its own merge
        assert "another base model" in refusal(checkpoint("qwen3_5_moe", hidden_size=48), *flags, *source)
        assert "--lora-rank 3 --lora-alpha 6" in refusal(folder, *flags, *source, "--lora-alpha", 7)
        assert "--target-modules" in refusal(folder, *flags, *source, "--target-modules", "o_proj")
    assert "slimecp export" in refusal(folder, "--load", root / "run")
    assert "--ref-load" in refusal(folder, *flags, "--load", root / "out")
    assert "adapter_config.json" in refusal(folder, *flags, "--lora-adapter-path", tmp_path / "absent")
    settings = shutil.copytree(root / "out/adapter", tmp_path / "dora") / "adapter_config.json"
    plain = json.loads(settings.read_text())
    variants = [("init_lora_weights", name) for name in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")]
    for key, value in [("use_dora", True), ("alora_invocation_tokens", [5]), *variants]:
        settings.write_text(json.dumps(plain | {key: value}))
        assert key in refusal(folder, *flags, "--lora-adapter-path", settings.parent)


def test_the_starting_adapter_is_the_reference_after_a_resume_too(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5")
    start = random_adapter(folder, tmp_path / "start", ["q_proj", "qkv"])  # the second is the vision tower's
    assert any("visual" in key for key in load_file(start / "adapter_model.safetensors"))
    flags = *oracle.FLAGS, *LORA, "--target-modules", "q_proj", "--kl-loss-type", "k2"

    def kl_after(rollouts, *more):
        config = trainer_config(folder, *flags, *more, batch=len(SHAPES))
        check_start(config, find_start(config))
        return run_ranks(config.world_size, train, config, rollouts, tmp_path / "out")[0][0]["train/kl_loss"]

    assert kl_after([0], "--lora-adapter-path", start, "--save", tmp_path / "run", "--save-interval", 1) == 0
    unbroken = kl_after([0, 1], "--lora-adapter-path", start)
    shutil.rmtree(start)
    assert unbroken > 0
    assert kl_after([1], "--load", tmp_path / "run", *layout_flags(tp=2)) == pytest.approx(unbroken, rel=1e-2)


def test_a_merged_export_keeps_an_update_that_bf16_would_round_away(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_reference(checkpoint("llama")).bfloat16().save_pretrained("base")
    flags = *LORA, "--bf16", "--lr", 1e-5, "--save", "run", "--save-interval", 1
    run_ranks(1, train, trainer_config("base", *flags, batch=len(SHAPES)), [0], tmp_path / "job")
    assert main(["export", "run", "command"]) == 0
    name = "model.layers.0.mlp.down_proj"
    for out in (tmp_path / "job", tmp_path / "command"):
        factors = load_file(adapter := out / "adapter/adapter_model.safetensors")
        a, b = (factors[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
        merged = AutoModelForCausalLM.from_pretrained(out, dtype="auto").state_dict()[f"{name}.weight"]
        update = merged - load_file("base/model.safetensors")[f"{name}.weight"]
        assert (update - ALPHA / RANK * b @ a).norm() < 0.01 * update.norm()
        assert json.loads((out / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "base"
        assert adapter.stat().st_mode == (out / "config.json").stat().st_mode


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--target-modules q_proj,qproj", "'qproj' names no projection of this model. It has in_proj_qkv, "),
        ("--target-modules lm_head", "'lm_head' names no projection"),
        ("--target-modules q_proj --exclude-modules linear_qkv", "leaves nothing"),
        ("--target-modules q_proj --exclude-modules mlp.gate", "--exclude-modules: 'mlp.gate'"),
        ("", "--lora-rank needs --target-modules"),
        ("--target-modules q_proj --lora-dropout 0.1", "--lora-dropout 0.1 is refused"),
        ("--target-modules q_proj --use-kl-loss --ref-update-interval 2", "--ref-update-interval is refused"),
        ("--target-modules q_proj --tensor-model-parallel-size 3 --actor-num-gpus-per-node 3", "attention heads (4)"),
    ],
)
def test_bad_flags_are_named(checkpoint, flags, words):
    with pytest.raises(UsageError) as raised:
        trainer_config(checkpoint("qwen3_5"), "--lora-rank", 4, *flags.split())
    assert words in str(raised.value)
