"""The flags and the `config.json` of DeepSeek's, Kimi's, GLM's, MiMo's and MiniMax's released models."""

import subprocess

import pytest

from harness.launchers import SCRIPTS
from harness.released import CONFIGS, released_shapes
from slimecp.config import parse_config
from slimecp.config.freezing import frozen_parameters
from slimecp.errors import UsageError
from slimecp.planner.engine_cache import EngineCache
from slimecp.planner.parameters import ParameterCounts

# As their makers name them, in billions and without a draft.
SIZES = {"deepseek-v3": 671, "kimi-k2": 1026, "kimi-k2-thinking": 1026, "moonlight": 16, "glm4.7-30B-A3B": 30}
SIZES |= {"glm4.5-106B-A12B": 106, "glm4.5-355B-A32B": 355, "glm4-9B": 9.4, "mimo-7B-rl": 7.6, "minimax-m2": 229}


def parse(folder, name, flags="", purpose="plan", **fields):
    return parse_config(["--hf-checkpoint", str(released_shapes(folder, name, **fields)), *flags.split()], purpose)


@pytest.mark.parametrize("name", CONFIGS)
def test_model_scripts_match_the_checkpoints(name, tmp_path):
    script = 'source "$0"; printf "%s\\n" "${MODEL_ARGS[@]}"'
    config = parse(
        tmp_path, name, subprocess.check_output(["bash", "-c", script, SCRIPTS / f"models/{name}.sh"], text=True)
    )
    assert {"num_layers", "hidden_size", "rotary_base"} <= config.given
    assert not [notice for notice in config.notices if "No effect" in notice]
    assert config.architecture.engine_problem is None
    assert ParameterCounts(config.architecture).total / 1e9 == pytest.approx(SIZES[name], rel=0.01)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("kimi-k2", "--kv-channels 64 --moe-router-pre-softmax --moe-router-bias-update-rate 0"),
        ("moonlight", "--rotary-scaling-factor 1 --mscale 1.0 --mscale-all-dim 1.0 --moe-router-num-groups 1"),
        ("glm4.7-30B-A3B", "--add-qkv-bias --no-position-embedding --moe-router-load-balancing-type seq_aux_loss"),
        ("glm4-9B", "--spec slime_plugins.models.glm4 get_glm_spec --no-check-for-nan-in-loss-and-grad"),
        ("minimax-m2", "--spec slime_plugins.models.minimax_m2 get_minimax_m2_layer_spec --ffn-hidden-size 1536"),
        ("mimo-7B-rl", "--mtp-num-layers 1 --enable-mtp-training --enable-experimental"),
    ],
)
def test_slimes_other_flags_for_them_are_taken(tmp_path, name, flags):
    given = {word[2:].replace("-", "_") for word in flags.split() if word.startswith("--")}
    assert given <= parse(tmp_path, name, flags).given


@pytest.mark.parametrize(
    ("name", "flags", "fields", "message"),
    [
        ("deepseek-v3", "--qk-head-dim 192", {}, "gives 128"),
        ("deepseek-v3", "--moe-router-topk-scaling-factor 1", {}, "gives 2.5"),
        ("deepseek-v3", "--mscale-all-dim 0.707", {}, "gives 1.0"),
        ("deepseek-v3", "--moe-router-bias-update-rate 0.001", {}, "keeps the checkpoint's values"),
        ("deepseek-v3", "--mtp-num-layers 1", {}, "no MTP head that can be trained"),
        ("deepseek-v3", "--only-train-params-name-list expert_bias", {}, "leaves nothing to train"),
        ("deepseek-v3", "", {"index_topk": 2048}, "no sparse attention"),
        ("deepseek-v3", "", {"scoring_func": "softmax"}, "scoring_func='softmax' is not supported"),
        ("deepseek-v3", "", {"n_group": 7}, "n_group 7 does not cut 256 experts"),
        ("deepseek-v3", "", {"topk_group": 9}, "cannot come from 9 of 8 groups"),
        ("deepseek-v3", "", {"rope_scaling": {"type": "linear", "factor": 2}}, "with latent attention, only yarn"),
        ("deepseek-v3", "", {"q_lora_rank": 1500}, "the input of self_attn.q_b_proj is 1500"),
        ("moonlight", "--q-lora-rank 1536", {}, "does not apply"),
        ("moonlight", "", {"mlp_layer_types": ["sparse"] + ["dense"] * 26}, "must be the first"),
        ("glm4.7-30B-A3B", "--tensor-model-parallel-size 8", {}, r"attention heads \(20\)"),
        ("glm4.5-106B-A12B", "--multi-latent-attention", {}, "does not apply"),
        ("mimo-7B-rl", "--post-mlp-layernorm", {}, "does not apply"),
        ("minimax-m2", "", {"attn_type_list": [0, 1]}, "only 1, which is full attention"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, flags, fields, message):
    with pytest.raises(UsageError, match=message):
        parse(tmp_path, name, flags, **fields)


def test_what_sglang_would_misread_cannot_generate(tmp_path):
    with pytest.raises(UsageError, match="cannot generate: SGLang has no tied embeddings"):
        parse(tmp_path, "glm4.5-106B-A12B", purpose="train", tie_word_embeddings=True)


def test_routers_biases_are_never_trained_and_every_engine_rank_caches_the_whole_latent(tmp_path):
    config = parse(tmp_path, "moonlight", "--rollout-num-gpus 4 --rollout-num-gpus-per-engine 4 --bf16")
    assert frozen_parameters(config) == {(layer, "mlp.router.expert_bias") for layer in range(1, 27)}
    assert EngineCache.of(config).token_bytes == 27 * 576 * 2
