"""Every flag of slime's command line works, is reported as having no effect, or is refused with a reason."""

import re

import pytest

from tests.config.conftest import parse, refusal

MOE = "--hf-checkpoint Qwen3.5-35B-A3B"
EVAL = "--eval-interval 5 --eval-prompt-data aime prompts.jsonl"
HOOKS = """dynamic-sampling-filter custom-generate-function rollout-function data-source custom-rm eval-function
    buffer-filter rollout-sample-filter rollout-all-samples-process custom-reward-post-process custom-advantage-function
    custom-pg-loss-reducer-function custom-rollout-log-function custom-eval-rollout-log-function
    custom-convert-samples-to-train-data rollout-data-postprocess custom-megatron-init
    custom-megatron-before-log-prob-hook custom-megatron-before-train-step-hook"""

# Each line is one valid job. Plugins must see every value in it under slime's attribute name.
WORKING = [
    "--actor-num-nodes 2 --actor-num-gpus-per-node 4 --rollout-num-gpus 6 --rollout-num-gpus-per-engine 2",
    "--colocate --num-gpus-per-node 4 --offload-train --offload-rollout --offload --update-weights-interval 2",
    "--update-weight-buffer-size 1024 --update-weight-transport disk --update-weight-disk-dir sync",
    "--rollout-external-engine-addrs 127.0.0.1:1 127.0.0.1:2 --distributed-timeout-minutes 30",
    "--num-layers 64 --hidden-size 5120 --ffn-hidden-size 17408 --num-attention-heads 24 --vocab-size 248320",
    "--group-query-attention --num-query-groups 4 --kv-channels 256 --disable-bias-linear --swiglu --qk-layernorm",
    "--normalization RMSNorm --norm-epsilon 1e-06 --apply-layernorm-1p --position-embedding-type rope --bf16",
    "--use-rotary-position-embeddings --rotary-percent 0.25 --rotary-base 10000000 --attention-output-gate",
    "--untie-embeddings-and-output-weights --attention-dropout 0.0 --hidden-dropout 0.0",
    "--spec slime_plugins.models.qwen3_5 get_qwen3_5_spec --num-critic-only-steps 0",
    f"{MOE} --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 512 --moe-shared-expert-gate",
    f"{MOE} --moe-shared-expert-intermediate-size 512 --moe-router-score-function softmax --moe-aux-loss-coeff 0",
    f"{MOE} --expert-model-parallel-size 8 --expert-tensor-parallel-size 1 --moe-layer-freq 1",
    "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --context-parallel-size 2 --sequence-parallel",
    "--pipeline-model-parallel-size 4 --decoder-first-pipeline-num-layers 10 --decoder-last-pipeline-num-layers 14",
    "--recompute-granularity full --recompute-method block --recompute-num-layers 2 --micro-batch-size 2",
    "--use-dynamic-batch-size --max-tokens-per-gpu 4096 --balance-data --balance-by-flops",
    "--log-probs-chunk-size 512 --ref-load Qwen3.5-27B --ref-ckpt-step 3",
    "--load run --save run --save-interval 20 --save-hf hf/{rollout_id} --start-rollout-id 4",
    "--load run --save run --no-save-optim --async-save --no-load-optim",
    "--prompt-data prompts.jsonl@[:10] --input-key q --label-key a --metadata-key m --tool-key t --apply-chat-template",
    "--rollout-shuffle --rollout-seed 1 --seed 2 --num-rollout 3 --rollout-batch-size 4 --n-samples-per-prompt 4",
    "--global-batch-size 32 --num-steps-per-rollout 2 --over-sampling-batch-size 12 --loss-mask-type qwen3_5",
    "--rollout-max-response-len 9 --rollout-max-prompt-len 10 --rollout-max-context-len 20",
    "--rollout-temperature 0.7 --rollout-top-p 0.9 --rollout-top-k 20 --rollout-skip-special-tokens",
    "--rollout-stop </a> </b> --rollout-stop-token-ids 1 2 --partial-rollout --mask-offpolicy-in-partial-rollout",
    "--custom-config-path empty.yaml --rm-type remote_rm --rm-url http://127.0.0.1:1 --group-rm",
    f"{EVAL} --reward-key score --eval-reward-key acc --skip-eval-before-train --n-samples-per-eval-prompt 16",
    f"{EVAL} --eval-max-response-len 5 --eval-top-p 0.5 --eval-top-k 1 --eval-temperature 0.0 --eval-input-key q",
    f"{EVAL} --eval-label-key a --eval-tool-key t --eval-max-prompt-len 7 --eval-min-new-tokens 2",
    f"{EVAL} --eval-max-context-len 99 --advantage-estimator gspo --eps-clip 0.1 --eps-clip-high 0.28 --eps-clip-c 3",
    "--use-kl-loss --kl-loss-coef 0.01 --kl-loss-type low_var_kl --use-unbiased-kl --ref-update-interval 4",
    "--advantage-estimator reinforce_plus_plus --normalize-advantages --kl-coef 0.1 --gamma 0.9 --entropy-coef 0.01",
    "--calculate-per-token-loss --use-tis --tis-clip 3 --tis-clip-low 0.5 --use-opsm --opsm-delta 0.01",
    "--use-rollout-logprobs --get-mismatch-metrics --custom-tis-function-path a.b",
    "--loss-type custom_loss --custom-loss-function-path a.b --optimizer adam --lr 0.001 --weight-decay 0.1",
    "--clip-grad 2 --adam-beta1 0.8 --adam-beta2 0.98 --adam-eps 1e-15 --lr-decay-style cosine --min-lr 1e-07",
    "--lr-warmup-fraction 0.1 --lr-decay-iters 50",
    "--lr-warmup-iters 5 --optimizer-cpu-offload --use-precision-aware-optimizer",
    "--use-wandb --wandb-project p --wandb-group g --wandb-key k --wandb-team t --wandb-host h --wandb-mode offline",
    "--use-wandb --wandb-dir w --wandb-run-id r --wandb-always-use-train-step --debug-rollout-only",
    "--use-tensorboard --tb-project-name p --tb-experiment-name e --log-passrate --log-multi-turn",
    "--log-reward-category kind --use-rollout-entropy --debug-train-only --load-debug-rollout-data d/{rollout_id}",
    "--save-debug-rollout-data r/{rollout_id} --save-debug-train-data t/{rollout_id} --dump-details details",
    "--sglang-mem-fraction-static 0.7 --sglang-ep-size 2 --sglang-enable-dp-attention --sglang-cuda-graph-bs 1 2 4",
    "--sglang-server-concurrency 8 --sglang-router-ip 127.0.0.1 --sglang-router-port 9 --router-policy cache_aware",
    "--sglang-router-request-timeout-secs 60 --sglang-enable-deterministic-inference",
    "--advantage-estimator ppo --lambd 0.9 --gamma 0.9 --value-clip 0.1 --kl-coef 0.1 --num-critic-only-steps 2",
    "--advantage-estimator ppo --save run --critic-save c --critic-load c --critic-lr 0.01 --critic-lr-warmup-iters 1",
    "--ci-test --ci-disable-kl-checker --ci-train-rollout-logprob-abs-diff-threshold 0.2 --deterministic-mode",
    "--ci-save-grad-norm a --ci-load-grad-norm b --load run --finetune --reset-optimizer-states --log-correct-samples",
    "--load-forge-rollout-data d --load-debug-rollout-data d --load-debug-rollout-data-subsample 0.5",
    "--rollout-buffer-url u --rollout-task-type t --fetch-trajectory-retry-times 2 --min-batch-collection-ratio 0.5",
    "--update-weight-transport disk --update-weight-disk-dir sync --update-weight-disk-keep-files",
    " ".join(f"--{hook}-path my.{number}" for number, hook in enumerate(HOOKS.split())),
]
RENAMED = [
    ("--no-offload-train --colocate", "offload_train", False),
    ("--no-offload-rollout --colocate", "offload_rollout", False),
    ("--disable-grpo-std-normalization", "grpo_std_normalization", False),
    ("--disable-rewards-normalization", "rewards_normalization", False),
    ("--disable-compute-advantages-and-returns --loss-type sft_loss", "compute_advantages_and_returns", False),
    ("--disable-rollout-global-dataset --rollout-function-path a.b", "rollout_global_dataset", False),
    ("--disable-wandb-random-suffix --use-wandb", "wandb_random_suffix", False),
    ("""--train-env-vars '{"A": "1"}'""", "train_env_vars", {"A": "1"}),
    ("""--apply-chat-template-kwargs '{"think": false}'""", "apply_chat_template_kwargs", {"think": False}),
    ("--rollout-sample-hook-path a.b --rollout-sample-hook-path c.d", "rollout_sample_hook_path", ["a.b", "c.d"]),
]
WITHOUT_EFFECT = """--update-weight-mode delta, --use-gated-attention, --moe-router-dtype fp32,
    --moe-token-drop-policy probs, --moe-token-dispatcher-type flex, --moe-enable-deepep, --moe-grouped-gemm,
    --moe-permute-fusion, --attention-backend flash, --attention-softmax-in-fp32, --accumulate-allreduce-grads-in-fp32,
    --qwen-gdn-backend flashqla, --mtp-loss-scaling-factor 0.1, --make-vocab-size-divisible-by 64,
    --seq-length 4096, --recompute-loss-function, --log-probs-max-tokens-per-gpu 9, --allgather-cp, --lambd 0.9,
    --value-clip 0.1, --use-distributed-optimizer, --use-fault-tolerance, --check-weight-update-equal, --num-epoch 2,
    --kl-coef 0.1, --kl-loss-coef 0.1, --wandb-project p, --train-backend megatron,
    --overlap-cpu-optimizer-d2h-h2d, --data-pad-size-multiplier 64, --critic-lr 1e-5, --use-critic,
    --update-weight-delta-encoding overwrite, --update-weight-delta-checksum blake3, --record-memory-history,
    --update-weight-local-checkpoint-dir d, --memory-snapshot-dir d, --memory-snapshot-num-steps 1, --http-proxy p,
    --memory-recorder memray, --profile-target train_actor train_log_probs, --distributed-backend nccl, --model-name m,
    --rollout-data-transport nixl, --use-distributed-post, --padded-vocab-size 9"""
REFUSED = """--fp16, --attention-dropout 0.1, --hidden-dropout 0.1, --moe-aux-loss-coeff 0.01,
    --opd-log-prob-top-k 8, --use-stateless-adam, --custom-model-provider-path a.b, --freeze-indexer,
    --custom-update-weight-post-write-path a.b, --megatron-deepgemm-forward-layers 1 2,
    --megatron-deepgemm-moe-forward-layers 1, --megatron-deepgemm-forward-modules a,
    --megatron-deepgemm-moe-forward-modules a,
    --keep-old-actor, --release-train,
    --prefill-num-servers 1,
    --fp8-format e4m3, --spec my.module my_spec"""


def split(table):
    return [entry.strip() for entry in table.split(",")]


@pytest.mark.parametrize("flags", WORKING)
def test_working_flags_reach_plugins_under_slimes_names(flags, workspace):
    config = parse(flags)
    args = config.flat()
    for given in flags.split("--")[1:]:
        name, *texts = given.split()
        value = args[name.replace("-", "_")]
        if not texts:
            assert value is True, name
        for text, item in zip(texts, value if isinstance(value, list) else [value], strict=bool(texts)):
            assert item in (text, str(workspace / text)) if isinstance(item, str) else item == float(text), name
    assert not [notice for notice in config.notices if "No effect" in notice]


@pytest.mark.parametrize(("flags", "key", "expected"), RENAMED)
def test_flags_whose_attribute_differs_from_their_text(flags, key, expected):
    assert parse(flags).flat()[key] == expected


@pytest.mark.parametrize("flags", split(WITHOUT_EFFECT))
def test_flags_without_effect_are_reported_once(flags):
    (notice,) = parse(f"{flags} {flags}").notices
    assert notice.startswith("No effect (")
    assert notice.partition("): ")[2] == flags.split()[0]


@pytest.mark.parametrize("flags", split(REFUSED))
def test_refused_flags_are_named_with_a_reason(flags):
    assert re.fullmatch(rf"{flags.split()[0]}[^:]* is refused: \w.+", refusal(flags))
