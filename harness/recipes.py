"""The flags and data of two small whole jobs: the 27B launcher scaled down, and SFT."""

import os
import subprocess

import yaml

from harness.jobs import PLUGINS, ROOT, TRAIN_ASYNC, write_rows

LAUNCHER = ROOT / "scripts/run-qwen3.5-27B-128k.sh"
ROLLOUTS = 4
SFT_ROLLOUTS = 40


def scaled_down(folder, model, *extra):
    write_rows(folder / "prompts.jsonl", [{"prompt": f"Say {row}", "label": "0"} for row in range(20)])
    (folder / "custom.yaml").write_text(yaml.safe_dump({"max_turns": 2}))
    flags = f"""
        --device cpu --hf-checkpoint {model} --prompt-data prompts.jsonl --load run --save run
        --num-layers 4 --hidden-size 32 --num-attention-heads 4 --num-query-groups 2 --kv-channels 16
        --vocab-size 263 --rotary-base 10000 --ffn-hidden-size 64
        --actor-num-nodes 1 --actor-num-gpus-per-node 2 --tensor-model-parallel-size 1
        --pipeline-model-parallel-size 1 --context-parallel-size 2 --rollout-num-gpus 1 --rollout-num-gpus-per-engine 1
        --num-rollout {ROLLOUTS} --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 4
        --over-sampling-batch-size 3 --rollout-max-response-len 6 --rollout-max-context-len 64 --lr 1e-3
        --custom-generate-function-path {PLUGINS}.converse --custom-rm-path {PLUGINS}.odd_share
        --custom-config-path custom.yaml
    """
    return [*flags.split(), *extra]


def separate_gpus(flags):
    listing = subprocess.check_output(["bash", LAUNCHER, *flags], env=os.environ | {"DRY_RUN": "1"}, text=True)
    return [word for word in listing.splitlines()[1:] if word != "--colocate"]


def sft_command(folder, model):
    folder.mkdir(exist_ok=True)
    turns = [[("user", f"Say {row}"), ("assistant", f"It is {row}.")] for row in range(23)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns]
    write_rows(folder / "chats.jsonl", rows)
    flags = f"""
        --device cpu --hf-checkpoint {model} --actor-num-gpus-per-node 2 --context-parallel-size 2
        --prompt-data chats.jsonl --input-key messages --rollout-shuffle --num-rollout {SFT_ROLLOUTS}
        --rollout-batch-size 4 --global-batch-size 4 --use-dynamic-batch-size --max-tokens-per-gpu 128
        --rollout-function-path slime.rollout.sft_rollout.generate_rollout --debug-train-only --loss-mask-type qwen3_5
        --loss-type sft_loss --calculate-per-token-loss --disable-compute-advantages-and-returns
        --val-size 4 --eval-interval 10 --lr 1e-2 --lr-decay-style cosine
        --load run --save run --save-interval 1000 --save-hf trained
    """
    return folder, *TRAIN_ASYNC, *flags.split()
