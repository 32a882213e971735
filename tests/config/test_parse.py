import pickle
import subprocess
import sys

import pytest

from slimecp.config import device, parse_config
from slimecp.errors import UsageError
from tests.config.conftest import BASE, parse, refusal

MOE = "--hf-checkpoint Qwen3.5-35B-A3B"
REFERENCE_LAYOUT = """--actor-num-nodes 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2
    --context-parallel-size 8"""


def test_defaults_follow_from_other_flags(workspace):
    config = parse("--colocate --num-steps-per-rollout 2 --rollout-max-context-len 100 --eps-clip 0.3 --save run")
    assert (config.world_size, config.data_parallel_size, config.cluster.rollout_num_gpus) == (8, 8, 8)
    assert config.cluster.offload_train and config.cluster.offload_rollout
    assert (config.rollout.global_batch_size, config.optimizer.lr_decay_iters) == (32, 20)
    assert (config.rollout.rollout_max_prompt_len, config.eval.eval_max_context_len) == (99, 100)
    assert (config.algorithm.eps_clip_high, config.rollout.over_sampling_batch_size) == (0.3, 8)
    assert config.tracking.metrics_file == str(workspace / "run/metrics.jsonl")
    assert (config.model.hidden_size, config.model_dir) == (5120, workspace / "Qwen3.5-27B")
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [("", "float32"), ("--bf16", "bfloat16"), ("--device cuda", "bfloat16"), ("--device cuda --fp32", "float32")],
)
def test_precision_follows_the_device(flags, dtype):
    assert parse(flags).dtype == dtype


@pytest.mark.parametrize(
    ("gpus", "visible", "submitted", "expected"),
    [(0, None, False, "cpu"), (8, None, False, "cuda"), (8, "", False, "cpu"), (8, "", True, "cuda")],
)
def test_a_submitted_driver_counts_gpus_that_ray_hides_from_it(monkeypatch, gpus, visible, submitted, expected):
    monkeypatch.setattr(device, "ask_driver", lambda _: gpus)
    for name, value in (("CUDA_VISIBLE_DEVICES", visible), ("RAY_JOB_CONFIG_JSON_ENV_VAR", submitted or None)):
        monkeypatch.delenv(name, raising=False)
        if value is not None:
            monkeypatch.setenv(name, str(value))
    assert parse("--device auto").device == expected


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("", (64,)),
        (f"{REFERENCE_LAYOUT} --decoder-last-pipeline-num-layers 30", (34, 30)),
        (f"{REFERENCE_LAYOUT} {MOE} --expert-model-parallel-size 8", (20, 20)),
        ("--pipeline-model-parallel-size 4 --decoder-first-pipeline-num-layers 10", (10, 18, 18, 18)),
    ],
)
def test_stages(flags, layers):
    assert parse(flags).stage_layers == layers


@pytest.mark.parametrize("text", ["[" + ",".join(["1"] * 40) + "]", "'([1] * 40)'", "1"])
def test_expert_layers_can_be_spelt_as_in_launchers(text):
    assert parse(f"{MOE} --moe-layer-freq {text} --ffn-hidden-size 512").model.num_experts == 256


def test_epochs_set_the_length_once_the_prompts_are_counted():
    config = parse(
        "--num-epoch 3 --global-batch-size 16 --lr-warmup-fraction 0.5", BASE.replace("--num-rollout 10", "")
    )
    sized = config.with_dataset_size(20)
    assert (sized.rollout.num_rollout, sized.rollout.num_rollout_per_epoch) == (6, 2)
    assert (sized.optimizer.lr_decay_iters, sized.optimizer.warmup_steps) == (24, 12)
    with pytest.raises(UsageError, match="--prompt-data gives 7"):
        config.with_dataset_size(7)
    assert parse("--num-epoch 3").with_dataset_size(20).rollout.num_rollout == 10


def test_the_last_of_a_repeated_flag_wins():
    config = parse("--lr 1 --sglang-dp-size 2 --router-policy=a --sglang-bs 1 -2 --lr=2 --sglang-dp-size 4 --seed 5")
    assert (config.optimizer.lr, config.rollout.seed) == (2, 5)
    assert config.engine.server_args == ("--sglang-dp-size", "4", "--sglang-bs", "1", "-2")
    assert config.engine.router_args == ("--router-policy", "a")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--contex-parallel-size 2", "did you mean --context-parallel-size?"),
        ("--context-parallel 2", "unknown flag --context-parallel; did you mean --context-parallel-size?"),
        ("--global_batch_size=8", "did you mean --global-batch-size?"),
        ("--colocate yes", "unexpected argument 'yes'"),
        ("--lr", "--lr: expected one argument"),
        ("--lr nan", "--lr must be a finite number"),
        ("--num-rollout 1.5", "--num-rollout must be a whole number"),
        ("--context-parallel-size 0", "--context-parallel-size must be at least 1"),
        ("--rollout-temperature 0", "--rollout-temperature must be above 0"),
        ("--kl-loss-type k9", "--kl-loss-type must be one of k1"),
        ("--apply-chat-template-kwargs [1]", "must be a JSON object"),
        ("--save ''", "--save needs a path"),
        ("--hidden-size 4096", "--hidden-size 4096 differs from config.json, which gives 5120"),
        ("--num-experts 8", "--num-experts does not apply"),
        (f"{MOE} --moe-layer-freq [1,0]", "--moe-layer-freq [1,0] differs"),
        ("--context-parallel-size 3", "8 training GPUs"),
        ("--actor-num-nodes 2 --tensor-model-parallel-size 16", "attention heads (24)"),
        ("--actor-num-gpus-per-node 3 --tensor-model-parallel-size 3", "GDN key heads (16)"),
        ("--actor-num-gpus-per-node 3 --pipeline-model-parallel-size 3", "cannot split the model's 64 layers"),
        ("--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 64", "cannot split"),
        ("--decoder-last-pipeline-num-layers 30", "needs --pipeline-model-parallel-size above 1"),
        ("--expert-model-parallel-size 2", "needs a model with experts"),
        (f"{MOE} --expert-model-parallel-size 16", "the 8 GPUs of a pipeline stage"),
        (f"{MOE} --expert-tensor-parallel-size 2", "--expert-tensor-parallel-size must be 1"),
        ("--global-batch-size 128", "exceeds the 64 samples"),
        ("--global-batch-size 12 --micro-batch-size 1", "is not a multiple of --micro-batch-size 1 x 8"),
        ("--global-batch-size 16 --num-steps-per-rollout 2", "--num-steps-per-rollout 2 x --global-batch-size 16"),
        ("--micro-batch-size 1 --balance-by-flops", "needs --use-dynamic-batch-size"),
        ("--over-sampling-batch-size 4", "is below --rollout-batch-size 8"),
        ("--rollout-num-gpus 3 --rollout-num-gpus-per-engine 2", "is not a positive multiple"),
        ("--rollout-max-context-len 9 --rollout-max-prompt-len 9", "must be below --rollout-max-context-len"),
        ("--advantage-estimator reinforce_plus_plus", "needs --normalize-advantages"),
        ("--use-tis --use-rollout-logprobs", "exclude each other"),
        ("--lr-warmup-iters 80", "must be below the schedule's 80 steps"),
        ("--debug-train-only", "needs --rollout-function-path"),
        ("--eval-interval 1", "--eval-interval needs"),
        ("--val-size 4 --eval-interval 1", "need --loss-type sft_loss"),
        ("--save-interval 1", "needs --save"),
        ("--save prompts.jsonl/run", "prompts.jsonl is not a folder"),
        ("--save /proc/run", "--save /proc/run: cannot write in /proc"),
        ("--save-debug-train-data prompts.jsonl/{rollout_id}.pt", "prompts.jsonl is not a folder"),
        ("--save-hf out/{step}", "may hold no braces but {rollout_id}"),
        ("--save-hf Qwen3.5-27B", "would overwrite"),
        ("--prompt-data absent.jsonl@[:5]", "absent.jsonl: no such file"),
        ("--eval-interval 1 --eval-prompt-data a absent.jsonl", "--eval-prompt-data a"),
        ("--hf-checkpoint ./absent", "--hf-checkpoint './absent': no such folder"),
        ("--ref-load Qwen3.5-27B/absent", "--ref-load 'Qwen3.5-27B/absent': no such folder"),
    ],
)
def test_mistakes_are_named(flags, message):
    assert message in refusal(flags)


def test_problems_are_listed_together():
    message = refusal("--num-layers 2 --fp16 --context-parallel-size 3 --prompt-data absent.jsonl")
    assert all(flag in message for flag in ("--num-layers", "--fp16", "--context-parallel-size", "--prompt-data"))
    message = refusal(base="")
    assert all(flag in message for flag in ("--hf-checkpoint", "--rollout-batch-size", "--num-rollout"))


def test_a_plan_assumes_gpus_and_opens_no_other_path():
    paths = "--prompt-data a --ref-load b/c --custom-config-path d --eval-config e --eval-interval 1 --device cpu"
    config = parse(paths, "--hf-checkpoint Qwen3.5-27B --n-samples-per-prompt 3", "plan")
    assert (config.device, config.dtype, config.rollout.global_batch_size) == ("cuda", "bfloat16", 8)


def test_data_needs_only_the_data_flags():
    config = parse("--prompt-data prompts.jsonl --input-key q --context-parallel-size 3", "", "data")
    assert config.data.input_key == "q"
    with pytest.raises(UsageError, match="--hf-checkpoint is required"):
        _ = config.model_dir


def test_weights_are_downloaded_only_for_a_valid_job(workspace, monkeypatch):
    requests = []

    def download(name, allow_patterns, ignore_patterns):
        requests.append(allow_patterns)
        return workspace / "Qwen3.5-27B"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert "--hidden-size" in refusal("--hf-checkpoint some/model --hidden-size 1")
    assert requests == [["config.json"]]
    config = parse("--hf-checkpoint some/model --ref-load some/model")
    assert "*.safetensors" in requests[-1]
    assert config.model_dir == config.checkpoint.ref_dir == workspace / "Qwen3.5-27B"


def test_secrets_reach_plugins_but_nothing_that_is_logged(workspace):
    (workspace / "custom.yaml").write_text("judge: hunter2\nwandb_key: hunter2")
    config = parse("""--sglang-api-key hunter2 --train-env-vars '{"T": "hunter2"}' --custom-config-path custom.yaml""")
    assert config.flat()["wandb_key"] == "hunter2"
    assert "hunter2" not in repr((config, config.public(), config.notices))
    assert config.public()["input_key"] == "input"


def test_help_lists_the_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_config(["--help"])
    assert "--context-parallel-size N" in capsys.readouterr().out


def test_parsing_imports_no_heavy_library():
    code = "import sys; from slimecp.config import parse_config; parse_config(sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, *BASE.split(), "--device", "auto"], text=True)
    assert not {"torch", "transformers", "ray", "huggingface_hub"} & set(modules.split())
