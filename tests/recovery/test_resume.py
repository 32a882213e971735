"""What a resumed or restarted job takes over, and what it says has changed."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from harness.jobs import series, write_rows
from slimecp.cli import main
from slimecp.system import restart_limit
from tests.recovery.conftest import checkpoints, first_prompts, prompts_seen
from tests.weights.folders import read_tensors

RUN = "--load run --save run"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
WITH_YARN = "--sglang-json-model-override-args", json.dumps({"rope_parameters": YARN})


def rope_of(folder):
    return AutoConfig.from_pretrained(folder).rope_parameters


@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --target-modules all-linear"])
def test_the_rotary_settings_stay_through_resumes_and_exports(train, flags):
    train(f"--save whole --num-rollout 2 {flags}", *WITH_YARN)
    train(f"{RUN} --num-rollout 1 {flags}", *WITH_YARN)
    train(f"{RUN} --num-rollout 2 --save-hf live {flags}")
    norms = [series(Path(run, "metrics.jsonl"), "train/grad_norm") for run in ("run", "whole")]
    assert norms[0] == norms[1]
    assert main(["export", "run", "offline"]) == 0
    assert YARN.items() <= rope_of("live").items() and rope_of("offline") == rope_of("live")

    plain = '{"rope_parameters":{"rope_type":"default"}}'
    output = train(f"{RUN} --num-rollout 3 --save-hf live {flags}", WITH_YARN[0], plain)
    assert rope_of("live")["rope_type"] == "default" and f" -> {plain}" in output


def test_the_mtp_head_stays_beside_the_rotary_settings(train, checkpoint):
    flags = f"{RUN} --hf-checkpoint {checkpoint('qwen3_5', mtp=True)} --mtp-num-layers 1 --enable-mtp-training"
    train(f"{flags} --num-rollout 1", *WITH_YARN)
    assert "Keeping the rotary settings" in train(f"{flags} --num-rollout 2")
    assert len(series(Path("run/metrics.jsonl"), "train/mtp_loss")) == 2


def test_a_resume_lists_what_changed_and_says_how_the_learning_rate_moves(train):
    flags = f"{RUN} --lr-decay-style linear --save-interval 1 --wandb-key hush-hush"
    train(f"{flags} --num-rollout 2")
    assert b"hush-hush" not in Path("run/iter_0000001/slimecp.json").read_bytes()

    output = train(f"{flags} --num-rollout 2 --load run/iter_0000000")
    assert "differ" not in output and "learning rate goes on at 0.005" in output

    output = train(f"{flags} --num-rollout 4 --clip-grad 0.5")
    changes = dict(re.findall(r"\n  (\S+): (.*)", output))
    assert changes == {"--num-rollout": "2 -> 4", "--lr-decay-iters": "2 -> 4", "--clip-grad": "1.0 -> 0.5"}
    assert re.search(r"WARNING: .* from the checkpoint's 0 to 0.005, .* --lr-decay-iters 2 keeps", output)
    assert series(Path("run/metrics.jsonl"), "train/lr-pg_0")[-2] == 0.005


def test_a_resume_continues_its_wandb_run_and_a_branch_has_its_own(train, monkeypatch):
    def init(**options):
        with open("inits.txt", "a") as file:
            print(options["id"], options["name"], options["resume"], file=file)
        return mock.Mock()

    monkeypatch.setitem(sys.modules, "wandb", mock.Mock(init=init, Error=RuntimeError))
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    for count, save in ((1, "run"), (2, "run"), (3, "branch")):
        train(f"--load run --save {save} --num-rollout {count} --use-wandb --wandb-project p --wandb-group g")
    first, resumed, branch = (line.split() for line in Path("inits.txt").read_text().splitlines())
    assert first == resumed and resumed[2] == "allow"
    assert branch[0] != first[0]


@pytest.mark.parametrize("name", ["run/iter_0000001", "best"])
def test_one_checkpoint_can_be_named(train, name):
    train("--save run --num-rollout 3 --save-interval 1")
    Path("best").symlink_to("run/iter_0000001")
    train(f"--load {name} --save branch --num-rollout 3")
    assert prompts_seen() == [*first_prompts(6), "p4", "p5"]
    assert checkpoints("branch") == ["02"]


def test_a_resume_notices_prompts_that_changed_in_content_alone(train):
    train(f"{RUN} --num-rollout 1")
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text().replace("\n", "\r\n"))
    assert "have changed" not in train(f"{RUN} --num-rollout 2")
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text().replace("p39", "q39"))
    assert "have changed since the checkpoint" in train(f"{RUN} --num-rollout 3")


DIES_WITHOUT_ITS_FILE = """
    from slime.rollout.data_source import RolloutDataSource
    from slime.utils.data import Dataset
    from slimecp.data.prompts import Prompt

    def before_step(args, rollout_id, *_):
        if rollout_id == 1 and Path("prompts.jsonl").exists():
            Path("prompts.jsonl").unlink()
            raise TrainerLost("it died")

    class WithDataset(RolloutDataSource):
        def __init__(self, args):
            super().__init__(args)
            self.dataset = Dataset(args.prompt_data, None, None, None, prompt_key="input")

    class ReadsByItself(RolloutDataSource):
        def __init__(self, args):
            super().__init__(type(args)(**vars(args) | {"prompt_data": None}))
            self.stream.prompts = [Prompt(0, line) for line in Path(args.prompt_data).read_text().splitlines()]
"""


@pytest.mark.parametrize("flags", ["", "--data-source-path hooks.WithDataset"])
def test_a_restart_goes_on_with_the_prompts_of_the_launch(train, flags):
    train(f"--save run --save-interval 1 --num-rollout 3 {flags}", plugin=DIES_WITHOUT_ITS_FILE)
    assert prompts_seen() == ["p0", "p1", "p2", "p3", "p2", "p3", "p4", "p5"]


def test_a_restart_ends_the_job_if_a_source_would_read_a_changed_file(train):
    flags = "--save run --save-interval 1 --num-rollout 3 --data-source-path hooks.ReadsByItself"
    assert "has changed since the launch" in train(flags, plugin=DIES_WITHOUT_ITS_FILE, status=1)


@pytest.mark.parametrize(("minutes_apart", "status"), [(61, 0), (59, 1)])
def test_trainer_restarts_refill_with_time(train, monkeypatch, minutes_apart, status):
    moments = iter(range(0, 10**6, 60 * minutes_apart))
    monkeypatch.setattr(restart_limit, "time", mock.Mock(monotonic=lambda: next(moments)))
    plugin = """
        def before_step(args, rollout_id, *_):
            if not (died := Path(f"died-{rollout_id}")).exists():
                died.touch()
                raise TrainerLost("it died")
    """
    output = train(
        "--save run --save-interval 1 --num-rollout 3 --max-trainer-restarts 1", plugin=plugin, status=status
    )
    assert output.count("Restarting the trainer") == (1 if status else 3)


def test_restarts_that_get_no_further_come_to_an_end(train, monkeypatch):
    moments = iter(range(0, 10**6, 7200))
    monkeypatch.setattr(restart_limit, "time", mock.Mock(monotonic=lambda: next(moments)))
    output = train("--num-rollout 1", plugin="def before_step(*_):\n    raise TrainerLost('it hung')", status=1)
    assert "10 restarts in a row got no further" in output


def test_a_checkpoint_is_evaluated_from_its_weights_alone(train):
    write_rows(Path("prompts.jsonl"), [{"input": f"Row {row} of a text."} for row in range(8)])
    Path("plain.yaml").write_text("custom_generate_function_path: null\nrollout_sample_filter_path: null")
    flags = (
        "--custom-config-path plain.yaml --loss-type sft_loss --n-samples-per-prompt 1 --val-size 2 --eval-interval 9"
    )
    train(f"{flags} --save run --num-rollout 2 --no-save-optim")
    Path("run/rollout/data_state_0000001.msgpack").unlink()
    train(f"{flags} --load run --num-rollout 0 --skip-eval-before-train --metrics-file eval.jsonl")
    before, after = series(Path("run/metrics.jsonl"), "eval/val_loss")
    assert series(Path("eval.jsonl"), "eval/val_loss") == [after] != [before]
    assert "holds no weights to evaluate" in train(f"{flags} --load rnu --num-rollout 0", status=2)


def test_an_fp32_export_has_the_update_that_bfloat16_rounds_away(train, checkpoint, caplog):
    origin = checkpoint("llama", num_hidden_layers=1, dtype=torch.bfloat16)
    flags = f"--hf-checkpoint {origin} --bf16 --lr 1e-6 --weight-decay 0 --num-rollout 1"
    train(f"{flags} --save run")
    assert main(["export", "run", "out", "--fp32"]) == 0
    name = "model.layers.0.mlp.up_proj.weight"
    update = read_tensors(Path("out"))[name] - read_tensors(origin)[name].float()
    assert update.abs().median() == pytest.approx(1e-6, rel=0.02)  # Adam's first step is the learning rate

    train(f"{flags} --save lean --no-save-optim")
    assert main(["export", "lean", "rounded", "--fp32"]) == 0
    assert "has no float32 master weights" in caplog.text
