import logging
import math
from types import SimpleNamespace

import pytest

from harness.shapes import qwen35_shapes
from harness.training import grouped_sequences, random_sequences
from slimecp.batch import TrainReport
from slimecp.config import parse_config
from slimecp.packing import pack_rollout
from slimecp.planner.flops import forward_flops
from slimecp.tracking import Tracker
from slimecp.tracking.progress import Progress


def test_the_line_of_a_rollout_averages_the_steps_that_were_applied(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    flags = f"--hf-checkpoint {qwen35_shapes(tmp_path, '0.8B')} --num-rollout 5 --rollout-batch-size 32"
    config = parse_config(flags.split(), "plan")
    steps = tuple(
        {"train/loss": loss, "train/grad_norm": norm, "train/skipped": int(math.isnan(loss))}
        for loss, norm in [(0.75, 1.0), (math.nan, math.nan), (-0.25, 3.0)]
    )
    with Tracker(config) as tracker, caplog.at_level(logging.INFO, "slimecp"):
        progress = Progress(config, tracker, asynchronous=False)
        progress.trained(TrainReport(steps, {"perf/actor_train_time": 1.0}))
        progress.finish()
    assert "Step 1 was skipped" in caplog.text
    assert "rollout 1/5 | mean of 2 steps | loss 0.2500 | grad norm 2 |" in caplog.text


def test_utilisation_is_the_models_flops_over_the_ranks_peak(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = parse_config(["--hf-checkpoint", str(qwen35_shapes(tmp_path, "0.8B")), "--num-rollout", "1"], "plan")
    sequences, logged = random_sequences(shapes=[(10, 90)]), {}
    progress = Progress(config, SimpleNamespace(log=logged.update), asynchronous=False)
    progress.generated([], sequences, {})
    step = {"train/loss": 0.0, "train/grad_norm": 1.0, "train/skipped": 0}
    progress.trained(TrainReport((step,), {"perf/actor_train_time": 2.0, "perf/peak_tflops": 0.5}))
    flops = 3 * forward_flops(config.architecture, 100, sequences[0].loss_mask.sum())
    assert logged["perf/actor_train_mfu"] == pytest.approx(flops / (8 * 2.0 * 0.5e12))


@pytest.mark.parametrize("lora", ["", "--lora-rank 2 --target-modules q_proj"])
def test_a_shared_prefix_is_logged_and_counted_once(tmp_path, lora):
    def logged_under(sharing):
        flags = f"--rollout-batch-size 8 --global-batch-size 8 --share-prefixes {sharing} {lora}"
        flags += " --actor-num-gpus-per-node 1 --use-dynamic-batch-size --max-tokens-per-gpu 4000"
        config = parse_config(["--hf-checkpoint", str(qwen35_shapes(tmp_path, "0.8B")), *flags.split()], "plan")
        progress = Progress(config, SimpleNamespace(log=(logged := {}).update), asynchronous=False)
        progress.packed(pack_rollout(grouped_sequences([(400, [4] * 8)]), config))
        step = {"train/loss": 0.0, "train/grad_norm": 1.0, "train/skipped": 0}
        progress.trained(TrainReport((step,), {"perf/actor_train_time": 1.0}))
        return logged

    shared, apart = logged_under("on"), logged_under("off")
    assert (shared["perf/shared_token_share"], apart["perf/shared_token_share"]) == (pytest.approx(7 * 400 / 3232), 0)
    left = shared["perf/actor_train_tflops"] / apart["perf/actor_train_tflops"]
    assert left == pytest.approx(1 - shared["perf/shared_flop_share"], rel=0.01) and 0.13 < left < 0.15
