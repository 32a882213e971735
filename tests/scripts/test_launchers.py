import json
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import save_file

from harness.launchers import LAUNCHERS, SCRIPTS, launcher_flags, model_shapes
from harness.shapes import MOE_SIZES, SIZES
from slimecp.config import parse_config


@pytest.mark.parametrize("name", [*(f"qwen3.5-{size}" for size in SIZES), *(f"qwen3-{size}" for size in MOE_SIZES)])
def test_model_scripts_match_the_checkpoints(name, tmp_path):
    script = 'source "$0"; printf "%s\\n" "${MODEL_ARGS[@]}"'
    flags = subprocess.check_output(["bash", "-c", script, SCRIPTS / f"models/{name}.sh"], text=True).split()
    config = parse_config([*flags, "--hf-checkpoint", str(model_shapes(name, tmp_path))], "plan")
    assert {"num_layers", "hidden_size", "rotary_base"} <= config.given


@pytest.mark.parametrize("name", LAUNCHERS)
def test_every_launcher_is_a_valid_job_without_idle_flags(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = parse_config([*launcher_flags(name, tmp_path), "--lr", "3e-5"])
    assert (config.optimizer.lr, config.notices, config.packs) == (3e-5, (), True)


@pytest.mark.parametrize(("name", "experts"), [("run-qwen3.5-27B-128k.sh", 1), ("run-qwen3.5-35B-A3B-128k.sh", 8)])
def test_the_reference_job(name, experts, tmp_path):
    args = parse_config(launcher_flags(name, tmp_path), "plan").flat()
    expected = {
        "world_size": 64,
        "tensor_model_parallel_size": 4,
        "pipeline_model_parallel_size": 2,
        "context_parallel_size": 8,
        "expert_model_parallel_size": experts,
        "sequence_parallel": True,
        "recompute_granularity": "auto",
        "global_batch_size": 1024,
        "num_steps_per_rollout": 1,
        "over_sampling_batch_size": 160,
        "rollout_max_response_len": 128000,
        "group_rm": True,
    }
    assert {key: args[key] for key in expected} == expected


@pytest.mark.parametrize("name", [name for name in LAUNCHERS if "qwen3.5" in name and "sft" not in name])
def test_qwen3_5_launchers_draft_with_a_trained_head_if_the_checkpoint_has_one(name, tmp_path):
    def drafts(*tensors, **options):
        for number, tensor in enumerate(tensors):
            save_file({tensor: numpy.zeros(1)}, model_shapes(name, tmp_path) / f"model-{number}.safetensors")
        args = parse_config(launcher_flags(name, tmp_path, **options), "plan").flat()
        assert args["enable_mtp_training"] == (args["sglang_speculative_algorithm"] == "EAGLE")
        return args["enable_mtp_training"]

    assert drafts() and not drafts(draft=False)
    assert not drafts("lm_head.weight")
    assert drafts("lm_head.weight", "mtp.fc.weight")


@pytest.fixture
def submit(tmp_path):
    """Calls the helper of an installed slimecp, with a `ray` that prints its arguments instead of submitting."""
    library = tmp_path / "checkout/scripts/lib"
    library.mkdir(parents=True)
    (library / "submit.sh").write_text((SCRIPTS / "lib/submit.sh").read_text())
    ray = tmp_path / "ray"
    ray.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    ray.chmod(0o755)
    flags = launcher_flags("run-qwen3.5-4B.sh", tmp_path)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(*extra, **variables):
        command = ["bash", "-euc", 'source "$0"; submit train.py "$@"', library / "submit.sh", *flags, *extra]
        environment = {"PATH": path, "HOME": str(tmp_path), "RAY_ADDRESS": "http://127.0.0.1:1"} | variables
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_submitted_job_keeps_its_folder_and_quoting_and_hides_the_token(submit, tmp_path):
    result = submit("--apply-chat-template-kwargs", '{"a": "b c"}', RAY_AUTH_TOKEN="hunter2")
    argv = json.loads(result.stdout)
    assert argv[:6] == ["job", "submit", "--", "env", "-C", str(tmp_path)]
    assert argv[-1] == '{"a": "b c"}'
    assert "hunter2" not in result.stdout + result.stderr


@pytest.mark.parametrize(("extra", "message"), [((), "needs its token"), (("--colocated",), "did you mean --colocate")])
def test_a_mistake_exits_2_before_anything_is_submitted(submit, extra, message):
    result = submit(*extra)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_keys_stay_out_of_the_command_that_ray_logs(submit, tmp_path):
    result = submit("--use-wandb", "--wandb-key", "hunter2", RAY_AUTH_MODE="disabled")
    assert json.loads(result.stdout)[4].startswith(f"SLIMECP_SECRETS_FILE={tmp_path}/")
    assert "hunter2" not in result.stdout + result.stderr
    assert not list(tmp_path.glob(".slimecp-*"))
