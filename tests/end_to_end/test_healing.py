"""One launch outlives the loss of its trainer, and ends where an unbroken one does."""

from pathlib import Path

import pytest

from harness.jobs import PLUGINS, TRAIN_ASYNC, run, series
from harness.ranks import run_ranks
from harness.rollout_job import job  # noqa: F401
from harness.training import train_rollout
from slimecp.config import parse_config
from slimecp.tracking.report.runs import read_runs
from slimecp.trainer import Trainer

FLAGS = f"""
    --device cpu --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl --rollout-shuffle --debug-train-only
    --rollout-batch-size 3 --n-samples-per-prompt 2 --num-steps-per-rollout 2 --num-rollout 7
    --lr 0.005 --lr-decay-style cosine --custom-generate-function-path {PLUGINS}.scripted
"""
FAULTS = """
    import os
    from pathlib import Path

    def in_the_trainer(args, rollout_id, data):
        died = Path(f"died-{rollout_id}")
        if rollout_id in (1, 4) and not died.exists():  # before the first checkpoint, and after it
            died.touch()
            os._exit(1)
        if rollout_id == 5:
            raise ValueError("the hook has a bug")
"""


def test_deaths_are_healed_and_a_mistake_is_saved_for_but_not_retried(job, checkpoint):  # noqa: F811
    job.write_plugin(FAULTS)
    flags = f"--hf-checkpoint {checkpoint('llama')} {FLAGS}"
    more = "--save run --save-interval 3 --rollout-data-postprocess-path plugin.in_the_trainer"
    output = run(job.folder, *TRAIN_ASYNC, *flags.split(), *more.split(), status=1)
    assert output.count("Restarting the trainer") == output.count("because trainer rank 0 died") == 2
    assert "the hook has a bug" in output.partition("run/iter_0000004")[2]
    assert sorted(path.name for path in Path("run").glob("iter_*")) == ["iter_0000002", "iter_0000004"]
    assert series(Path("run/metrics.jsonl"), "train/step") == [0, 1, *range(8), *range(6, 10)]

    config, rollouts = parse_config(flags.split()), job.open(flags)
    batches = [rollouts.to_sequences(rollouts.generate(rollout_id).samples) for rollout_id in range(5)]

    def unbroken():
        trainer = Trainer(config)
        return [step for batch in batches for step in train_rollout(trainer, config, batch).steps]

    (steps,), (report,) = run_ranks(1, unbroken), read_runs([Path("run")])
    for name in ("train/grad_norm", "train/lr-pg_0"):
        assert report.curves[name].values == pytest.approx([step[name] for step in steps], rel=1e-5)
    assert report.curves["health/trainer_restarts"].values == [1, 1, 1, 2, 2]
