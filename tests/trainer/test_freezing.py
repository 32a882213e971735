"""--freeze-params-name-list and --only-train-params-name-list: the choice, the update, memory and checkpoints."""

import re

import pytest

from harness import oracle
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.config.freezing import frozen_parameters
from slimecp.errors import UsageError
from slimecp.trainer import Trainer
from slimecp.weights.check import check_optimizer_state
from slimecp.weights.start import find_start
from tests.trainer.test_checkpoints import config_for, train_until

FREEZE, ONLY = "--freeze-params-name-list", "--only-train-params-name-list"
FULL = ("--recompute-granularity", "full")
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "options", "flags", "frozen"),
    [
        (
            "qwen3_moe",
            {},
            (FREEZE, "router", "embedding", "output_layer", *layout_flags(tp=2, ep=2)),
            "gate\\.|embed|lm_",
        ),
        ("qwen3_5_moe", {}, (ONLY, r"\.experts\.", *layout_flags(cp=2, ep=2), *FULL), r"^(?!.*\.experts\.)"),
        ("qwen3_5_text", TIED, (ONLY, r"layers\.2\.", *layout_flags(pp=2, dp=2), *FULL), r"^(?!.*layers\.2\.)"),
    ],
    ids=["routers and vocabulary", "only experts", "a stage with nothing to train"],
)
def test_the_update_matches_transformers(checkpoint, family, options, flags, frozen):
    folder, sequences = checkpoint(family, **options), random_sequences()
    config = trainer_config(folder, *oracle.FLAGS, *flags, reference=folder)

    def update():
        trainer = Trainer(config)
        step = train_rollout(trainer, config, sequences).steps[0]
        with_state = {owned.parameter for owned in trainer._optimizer.owned_ranges()}
        for parameter in trainer._model.parameters():
            if not parameter.requires_grad:
                assert parameter not in with_state and parameter.grad is None and not hasattr(parameter, "main_grad")
        trainer.offload()
        assert not any(parameter.untyped_storage().size() for parameter in trainer._model.parameters())
        trainer.onload()
        return step, dict(trainer.named_weights())

    (step, weights), *others = run_ranks(config.world_size, update, timeout=90)
    expected = oracle.grpo(folder, folder, [sequences], frozen=frozen)
    assert step["train/grad_norm"] == pytest.approx(expected.grad_norms[0], rel=2e-4)
    assert step["train/lr-pg_0"] == oracle.LR
    assert all(other == step for other, _ in others)
    oracle.assert_same_update(folder, weights, expected.weights, frozen=frozen)


@pytest.mark.slow
def test_a_checkpoint_is_whole_and_continues_under_another_layout(checkpoint, tmp_path):
    model, flags = checkpoint("qwen3_moe"), (FREEZE, "router", r"layers\.[01]\.", "embedding")
    frozen = r"gate\.|layers\.[01]\.|embed"
    expected = train_until(config_for(model, tmp_path / "whole", *flags), 4)[1]
    train_until(config_for(model, tmp_path / "pieces", *flags, *layout_flags(pp=2, dp=2, ep=2)), 2)
    weights = train_until(config_for(model, tmp_path / "pieces", *flags, *layout_flags(cp=2)), 4)[1]
    oracle.assert_same_update(model, weights, expected, frozen=frozen)

    def check(*flags):
        config = config_for(model, tmp_path / "pieces", *flags)
        check_optimizer_state(config, find_start(config))

    check(ONLY, r"layers\.3\.self_attention")
    check("--no-load-optim")
    with pytest.raises(UsageError, match=r"embed_tokens.weight was frozen.*--no-load-optim"):
        check(FREEZE, "router")


@pytest.mark.parametrize(
    ("family", "pattern", "expected"),
    [
        ("qwen3_5_moe", "gate", ["mlp.shared_experts.gate_weight"]),  # in Megatron's names, not the router
        ("qwen3_moe", r"mlp\.gate\.", ["mlp.router.weight"]),  # none of Megatron's: the checkpoint's
        ("qwen3_moe", r"linear_fc1\.weight\d", ["mlp.experts.gate_up_proj"]),
        ("qwen3", "linear_fc1", ["mlp.linear_fc1.weight", "post_attention_layernorm.weight"]),
        ("qwen2", r"linear_qkv\.(bias|layer)", ["input_layernorm.weight", "self_attn.qkv_proj.bias"]),
        ("qwen3_5", r"self_attention\.linear_attn\.(in_proj|A_)", ["linear_attn.A_log", "linear_attn.in_proj.weight"]),
        ("qwen3", "final_layernorm", ["decoder.final_norm.weight"]),
    ],
)
def test_patterns_mean_what_they_do_in_slime(checkpoint, family, pattern, expected):
    frozen = frozen_parameters(trainer_config(checkpoint(family), FREEZE, pattern))
    assert sorted({parameter for _, parameter in frozen}) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((FREEZE, "router", "rooter"), "'rooter' matches no parameter of this model, which has embedding"),
        ((ONLY, "layers.(0"), "is not a regular expression"),
        ((FREEZE, "in_proj_z"), "in_proj_z.weight but not model.layers.0.linear_attn.in_proj_qkv.weight"),
        ((FREEZE, "router", ONLY, "experts"), "exclude each other"),
        ((FREEZE, "."), "leaves nothing to train"),
    ],
)
def test_mistakes(checkpoint, flags, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        trainer_config(checkpoint("qwen3_5_moe"), *flags)
