import json
import random
import subprocess
import sys
from dataclasses import replace
from statistics import fmean, median
from types import SimpleNamespace
from unittest import mock

import pytest

from harness.shapes import REFERENCE_JOB, qwen35_shapes
from slimecp.cli import main
from slimecp.generation.metrics import prefixed, sample_metrics
from slimecp.planner.changes import Change
from slimecp.planner.decoding import Decoder
from slimecp.planner.engine_changes import FP8_CACHE, FP8_WEIGHTS, SPECULATION, trained_draft
from slimecp.planner.estimate import GIB
from slimecp.planner.generation import batch_generation, stream_generation
from slimecp.planner.hardware import GPUS
from slimecp.planner.iteration import estimate_iteration
from slimecp.planner.lengths import Demand, Lengths
from slimecp.planner.plan import make_plan
from slimecp.sample import Sample
from slimecp.tracking.metrics_file import MetricsFile
from slimecp.tracking.past_lengths import past_lengths

REFERENCE = (
    f"{REFERENCE_JOB} --colocate --rollout-num-gpus-per-engine 4 --sglang-mem-fraction-static 0.7 "
    "--rollout-batch-size 128 --n-samples-per-prompt 8 --global-batch-size 1024 --over-sampling-batch-size 160 "
    "--rollout-max-response-len 128000 --median-response-len 30000"
)
SMALL = (
    "--rollout-batch-size 32 --n-samples-per-prompt 8 --num-steps-per-rollout 2 --rollout-max-response-len 16384 "
    "--recompute-granularity auto"
)
MEDIAN = "--median-response-len 4000"
ROUNDING = ("--sglang-quantization", "--sglang-kv-cache-dtype")


@pytest.fixture
def plan(capsys):
    def command(*flags, status=0):
        with mock.patch("slimecp.tracking.set_up_logging"):
            assert main(["plan", *map(str, flags)]) == status
        output = capsys.readouterr()
        return output.err if status == 2 else json.loads(output.out) if "--json" in flags else output.out

    return command


def iteration_of(config, lengths):
    planned = make_plan(config)
    decoder = Decoder(config, GPUS[config.cluster.gpu_type or "H100"], planned.capacity)
    return planned, estimate_iteration(config, decoder, Demand.of(config, lengths), planned.stages)


def test_the_reference_job_mostly_generates_and_can_be_made_2_3_times_as_fast_without_torch(flags_for):
    code = "import sys; from slimecp.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"

    def planned(*more):
        command = [sys.executable, "-c", code, "plan", "--json", *flags_for("27B", REFERENCE, "--gpu-type H100", *more)]
        return json.loads(subprocess.check_output(command))

    result = planned()
    own, fastest = result["estimated_iteration"], result["fastest_iteration"]
    assert own["generation_seconds"] > 3 * own["training_seconds"]
    assert own["seconds"] == pytest.approx(
        sum(own[f"{part}_seconds"] for part in ("generation", "training", "sync")), abs=0.01
    )
    assert own["seconds"] / fastest["seconds"] >= 2.3
    assert "--enable-mtp-training" in fastest["exact"]["flags"]
    assert all(flag in " ".join(fastest["policy_changes"]) for flag in ROUNDING)
    assert planned(fastest["flags"])["estimated_iteration"]["seconds"] == fastest["seconds"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "flags", "gpus", "absent"),
    [
        ("4B", "--colocate --offload --tensor-model-parallel-size 2", 8, ()),
        ("4B", "--actor-num-gpus-per-node 6 --rollout-num-gpus 2 --fully-async --gpu-type A100", 8, ROUNDING),
        (
            "35B-A3B",
            "--colocate --actor-num-nodes 2 --expert-model-parallel-size 8 --rollout-num-gpus-per-engine 8",
            16,
            (),
        ),
        (
            "llama-3B",
            "--actor-num-gpus-per-node 4 --rollout-num-gpus 4 --micro-batch-size 2",
            8,
            ("mtp", "speculative"),
        ),
    ],
)
def test_each_suggestion_parses_fits_and_takes_the_time_stated(plan, flags_for, config_for, size, flags, gpus, absent):
    job, layers = (SMALL, flags), 8
    result = plan("--json", *flags_for(size, MEDIAN, *job, layers=layers))
    fastest, before = result["fastest_iteration"], config_for(size, *job, layers=layers)
    assert fastest["seconds"] <= fastest["exact"]["seconds"] < result["estimated_iteration"]["seconds"]
    assert not {*ROUNDING, "--fully-async", "--exp-avg-dtype"} & set(fastest["exact"]["flags"].split())
    assert not any(word in fastest["flags"] for word in absent)
    for suggestion in {each["flags"]: each for each in (fastest, fastest["exact"])}.values():
        after = config_for(size, *job, suggestion["flags"], layers=layers)
        again, iteration = iteration_of(after, Lengths.around(4000))
        assert again.fits
        assert iteration.seconds == pytest.approx(suggestion["seconds"], abs=1e-3)
        assert after.world_size + after.cluster.rollout_num_gpus * (not after.cluster.colocate) <= gpus
        assert after.rollout.global_batch_size == before.rollout.global_batch_size


def test_a_change_to_the_engines_is_what_the_parser_makes_of_its_flags(config_for):
    flags = "--colocate --sglang-mem-fraction-static 0.7 --correct-mismatch --logprob-gap-warning 1"
    before = config_for("4B", SMALL, flags)
    moved = Change(0, {"colocate": False, "rollout_num_gpus": 2, "sglang_mem_fraction_static": 0.8})
    change = Change.joined([moved, trained_draft(before), FP8_WEIGHTS, FP8_CACHE])
    assert SPECULATION.flags in change.flags and "--no-colocate" in change.flags
    assert change.applied_to(before) == config_for("4B", SMALL, flags, change.flags)


def test_the_text_lists_apart_what_changes_the_policy_and_offers_no_head_that_the_model_lacks(plan, tmp_path):
    model = qwen35_shapes(tmp_path, "4B", mtp_num_hidden_layers=0)
    flags = "--hf-checkpoint", model, "--colocate", *SMALL.split()
    assert "give --median-response-len" in plan(*flags)
    text = plan(*flags, *MEDIAN.split()).partition("Estimated iteration")[2]
    same, _, changed = text.partition("If the sampling policy may change")
    assert all(words in same for words in ("generation", "training", "weight sync", "An estimate, not a timing"))
    assert "fp8" not in same and "--sglang-kv-cache-dtype fp8_e4m3: the engines attend" in changed
    assert "mtp" not in text


def test_a_supervised_job_only_trains(config_for):
    _, iteration = iteration_of(
        config_for("4B", SMALL, "--debug-train-only --loss-type sft_loss"), Lengths.around(4000)
    )
    assert iteration.seconds == iteration.training > 0


def test_full_length_samples_train_as_long_as_the_step_estimate_says(config_for):
    full = Lengths("a test", 131071, 131071, 131071, prompt=1)
    planned, iteration = iteration_of(
        config_for("27B", REFERENCE_JOB, "--gpu-type H100 --colocate --rollout-num-gpus-per-engine 4"), full
    )
    assert iteration.training == pytest.approx(planned.time.seconds, rel=1e-3)


def test_one_sample_decodes_at_the_speed_at_which_the_weights_are_read(config_for):
    def seconds(size, *flags):
        return Decoder(config_for(size, *flags), GPUS["H200"], 140 * GIB).token_seconds(1, 1)

    reading = 2 * 25.6e9 / (0.8 * 4.8e12)  # without the input embedding
    assert reading < seconds("27B") < 1.2 * reading
    assert 0.5 < seconds("27B", "--sglang-quantization fp8") / seconds("27B") < 0.65
    assert seconds("35B-A3B") < seconds("27B") / 5  # it reads only the experts that it is routed to


def a_decoder(cache_tokens=1e9, most_running=1000):
    """A pass takes a second, a tenth for each sample, and a millisecond for each token that it reads."""
    return SimpleNamespace(
        cache_tokens=cache_tokens,
        most_running=most_running,
        shares_prompts=False,
        token_seconds=lambda running, context: 1 + running / 10 + context / 1000,
        prefill_seconds=lambda tokens, cached=0: tokens / 100,
    )


def token_by_token(groups, decoder, demand):
    """When each group ends on one engine."""
    waiting = [SimpleNamespace(group=n, length=length, done=0) for n, group in enumerate(groups) for length in group]
    running, ends, now = [], {}, 0

    def held():
        return sum(demand.prompt + sample.done for sample in running)

    while waiting or running:
        while waiting and len(running) < decoder.most_running:
            new = demand.prompt + waiting[0].done
            if running and held() + new + demand.limit / 10 * (len(running) + 1) > decoder.cache_tokens:
                break
            now += decoder.prefill_seconds(new)
            running.append(waiting.pop(0))
        if held() + len(running) > decoder.cache_tokens:
            waiting.insert(0, running.pop())
        now += decoder.token_seconds(len(running), held())
        for sample in running:
            sample.done += 1
            ends[sample.group] = now
        running = [sample for sample in running if sample.done < sample.length]
    return list(ends.values())


@pytest.mark.parametrize("limits", [{}, {"most_running": 5}, {"cache_tokens": 3000}])
@pytest.mark.parametrize("started", [12, 16])
def test_the_simulation_agrees_with_decoding_token_by_token(config_for, limits, started):
    demand, decoder = Demand(Lengths.around(300), 12, started, 4, prompt=50, limit=1000), a_decoder(**limits)
    groups = demand.groups(started)
    ends = sorted(end for engine in (0, 1) for end in token_by_token(groups[engine::2], decoder, demand))
    simulated = batch_generation(config_for("4B", "--rollout-num-gpus 2"), decoder, demand)
    assert simulated.seconds == pytest.approx(ends[11], rel=0.02)


def test_drops_cost_time_and_streaming_saves_the_tail(config_for):
    def seconds(*flags, started=48, model=batch_generation, **lengths):
        demand = Demand(replace(Lengths.around(300), **lengths), 32, started, 4, prompt=50, limit=4000)
        return model(config_for("4B", "--rollout-num-gpus 8", *flags), a_decoder(), demand).seconds

    assert seconds(dropped=0.6) > seconds(dropped=0.2) > seconds()
    stream = "--fully-async --async-max-concurrent-samples 256"
    assert seconds(stream, model=stream_generation) < seconds(started=32) / 2


def test_carrying_over_wastes_no_token_and_aborting_does(config_for):
    def tokens(*flags):
        decoder = a_decoder()
        decoder.token_seconds, decoder.prefill_seconds = lambda running, context: running, lambda *sizes: 0
        return batch_generation(config_for("4B", *flags), decoder, demand).seconds

    demand = Demand(Lengths.around(300), 64, 128, 4, prompt=50, limit=600)
    assert tokens("--partial-rollout") == pytest.approx(64 * 4 * demand.moments[0], rel=0.01)
    assert tokens() > 1.5 * 64 * 4 * demand.moments[0]


def test_a_huge_job_takes_as_long_as_a_like_part_of_it(config_for):
    def seconds(scale):
        demand = Demand(Lengths.around(300), 128 * scale, 160 * scale, 8, prompt=50, limit=1000)
        return batch_generation(config_for("4B", "--rollout-num-gpus", 16 * scale), a_decoder(), demand).seconds

    assert seconds(10_000) == pytest.approx(seconds(1), rel=0.1)


def write_run(folder, *rollouts, **more):
    file = MetricsFile(folder / "metrics.jsonl")
    for lengths in rollouts:
        status = {True: Sample.Status.TRUNCATED, False: Sample.Status.COMPLETED}
        samples = [Sample(index=i, response_length=n, status=status[n == 16384]) for i, n in enumerate(lengths)]
        totals = {"response_lengths": fmean(lengths), "total_lengths": fmean(lengths) + 700}
        file.write(prefixed("rollout/", sample_metrics(samples) | totals | more), "rollout/step")
    file.close(failed=False)


@pytest.mark.parametrize("draw", [lambda r: r.lognormvariate(8.5, 1), lambda r: r.uniform(100, 9000), lambda r: 500])
def test_the_lengths_of_a_run_come_back_from_its_metrics(tmp_path, draw):
    chance = random.Random(0)
    real = [min(int(draw(chance)), 16384) for _ in range(256)]
    write_run(tmp_path, [5] * 256, *[real] * 10)
    (drawn,) = Demand(past_lengths(tmp_path, 32, 8), 1, 1, 256, prompt=1, limit=1e9).groups(1)
    for statistic in (min, median, fmean, max):
        assert statistic(drawn) == pytest.approx(statistic(real), rel=0.02)
    assert fmean(n**2 for n in drawn) == pytest.approx(fmean(n**2 for n in real), rel=0.1)


def test_a_plan_takes_lengths_drops_and_acceptance_from_a_run(plan, flags_for, tmp_path):
    flags = flags_for("4B", SMALL, "--colocate", SPECULATION.flags, "--lengths-from", tmp_path, layers=4)
    assert "--lengths-from: cannot read" in plan(*flags, status=2)
    (tmp_path / "metrics.jsonl").write_text('[1]\n{"rollout/response_len/median": "long"}\n{"torn')
    assert "holds no rollout's response lengths" in plan(*flags, status=2)
    assert "not allowed with --lengths-from" in plan(*flags, *MEDIAN.split(), status=2)
    for median_len in ("0", "long", "9" * 400):
        assert "--median-response-len" in plan(*flags[:-2], "--median-response-len", median_len, status=2)
    write_run(tmp_path, [1000, 3000, 5000], **{"spec_accept_length": 2.2, "dynamic_filter/drop_zero_std_0.0": 8})
    basis = plan("--json", *flags)["estimated_iteration"]["basis"]
    assert all(words in basis for words in ("prompts of 700", "median 3,000", "2.2 tokens a pass", "drop 20%"))
