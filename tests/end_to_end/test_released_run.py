"""The run folders that commits 3f12a7e and bb4901f wrote are reported, and resume as those commits went on.

Each ran `FLAGS` to the end. The checkpoint and data state after rollout 1 are kept, as if it had crashed later.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from harness.jobs import PLUGINS, series
from harness.ranks import run_ranks
from harness.rollout_job import job  # noqa: F401
from harness.training import train_rollout
from slimecp.cli import main
from slimecp.config import parse_config
from slimecp.tracking.report.runs import read_runs
from slimecp.trainer import Trainer
from slimecp.weights.start import find_start

RUNS = pytest.mark.parametrize("name", ["released_run", "released_run_bb4901f"])
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
FLAGS = f"""
    --device cpu --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl --rollout-shuffle --debug-train-only
    --custom-generate-function-path {PLUGINS}.scripted --rollout-batch-size 2 --over-sampling-batch-size 3
    --partial-rollout --n-samples-per-prompt 4 --num-steps-per-rollout 2 --num-rollout 4
    --lr 0.005 --adam-eps 0.01 --lr-decay-style cosine --load run --save run --save-interval 2
"""


@RUNS
def test_it_resumes_with_the_same_prompts_weights_moments_and_schedule(job, checkpoint, name):  # noqa: F811
    shutil.copytree(Path(__file__).with_name(name), "run")
    job.write_rows("prompts.jsonl", [{"input": f"p{row}", "label": ""} for row in range(7)])
    flags = f"--hf-checkpoint {checkpoint('llama', **SHAPE, **HEADS)} {FLAGS}"
    config, rollouts = parse_config(flags.split()), job.open(flags)
    start = find_start(config)
    assert (start.first_rollout_id, start.weight_version) == (2, 2)
    rollouts.load(start.data_rollout_id)
    samples = {rollout_id: rollouts.generate(rollout_id).samples for rollout_id in (2, 3)}
    assert [sample.prompt for each in samples.values() for sample in each[::4]] == ["p6", "p0", "p5", "p5"]
    sequences = {rollout_id: rollouts.to_sequences(each) for rollout_id, each in samples.items()}

    def work():
        trainer = Trainer(config)
        steps = [step for i in sequences for step in train_rollout(trainer, config, sequences[i], i).steps]
        trainer.save(3)
        return steps

    (steps,) = run_ranks(1, work)
    for key in ("train/grad_norm", "train/lr-pg_0"):
        assert [step[key] for step in steps] == pytest.approx(series(Path("run/metrics.jsonl"), key)[4:], rel=1e-4)
    assert find_start(config).first_rollout_id == 4


@RUNS
def test_it_is_reported(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(name), tmp_path / "run"))
    (run,) = read_runs([Path()])
    assert run.curves["rollout/raw_reward"].values == [0.75, 0.75, 0.5, 0.375]
    assert (sorted(run.samples), run.unreadable_lines) == ([0, 1, 2, 3], 0)
    assert main(["report", "."]) == 0
    assert "<svg" in next(Path().glob("*.html")).read_text()


@RUNS
def test_it_is_exported(checkpoint, tmp_path, name):
    origin = checkpoint("llama", **SHAPE, **HEADS)
    assert (
        main(["export", str(Path(__file__).with_name(name)), str(tmp_path), "--fp32", "--hf-checkpoint", str(origin)])
        == 0
    )
    before, after = (load_file(folder / "model.safetensors") for folder in (origin, tmp_path))
    assert all(0 < abs(after[key] - before[key]).max() < 4 * 0.005 for key in before)  # four steps of Adam
