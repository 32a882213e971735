import json
import logging
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from harness.launchers import LAUNCHERS, launcher_flags
from slimecp.cli import main
from slimecp.planner import plan as planner
from slimecp.planner.estimate import GIB
from slimecp.planner.plan import log_plan_summary, make_plan

REFERENCE = (
    "--actor-num-nodes 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 --context-parallel-size 8 "
    "--sequence-parallel --recompute-granularity full --use-kl-loss --rollout-max-context-len 131072"
)
ONE_GPU = "--actor-num-gpus-per-node 1 --rollout-max-context-len 32768"
PACKED = "--context-parallel-size 4 --use-dynamic-batch-size --max-tokens-per-gpu 5000"


@pytest.fixture
def run(capsys):
    def command(*flags):
        with mock.patch("slimecp.tracking.set_up_logging"):
            status = main(["plan", *flags])
        return status, capsys.readouterr()

    return command


@pytest.mark.parametrize(
    ("size", "flags", "most_gib"),
    [
        ("27B", "", 36),
        ("27B", f"--rollout-max-context-len {1 << 20}", 80),
        ("27B", "--actor-num-nodes 2 --context-parallel-size 2", 80),
        ("35B-A3B", "--expert-model-parallel-size 8", 80),
    ],
)
def test_the_reference_jobs_fit(config_for, size, flags, most_gib):
    plan = make_plan(config_for(size, REFERENCE, flags))
    assert plan.peak <= most_gib * GIB
    assert plan.fits
    assert plan.suggestions == []


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_launcher_fits(run, tmp_path, launcher):
    status, output = run(*launcher_flags(launcher, tmp_path))
    assert status == 0, output


def test_a_job_that_does_not_fit_says_why_and_its_suggestions_fit(run, flags_for):
    flags = flags_for("4B", ONE_GPU)
    status, output = run(*flags)
    assert status == 1
    assert "Does not fit: backward on stage 0" in output.out
    assert "The largest terms: activations" in output.out
    status, output = run("--json", *flags)
    result = json.loads(output.out)
    assert (status, result["fits"], result["context_len"]) == (1, False, 32768)
    assert result["peak_gib"] == result["stages"][0]["phases"]["backward"]["total_gib"] > 80
    assert "--actor-num" not in result["suggestions"][0]
    assert all(run(*flags, *suggestion.split())[0] == 0 for suggestion in result["suggestions"])
    assert run(*flags, "--gpu-memory-gib", "300")[0] == 0


@pytest.mark.parametrize(
    "flags",
    [
        *("--tensor-model-parallel-size 3", "--gpu-memory-gib 0", "--sglang-mem-fraction-static most --colocate"),
        *("--jsn", "--over-sampling-batch-size 1 --rollout-batch-size 8", "--rollout-top-k 0", "--rm-type maths"),
        *("--rollout-num-gpus 3 --rollout-num-gpus-per-engine 2", "--save-interval 2", "--val-size 2"),
        *("--rollout-max-prompt-len 9 --rollout-max-context-len 9", "--sglang-no-such-option"),
    ],
)
def test_bad_flags_are_named(run, flags_for, flags):
    status, output = run(*flags_for("4B", flags))
    assert status == 2
    assert flags.split()[0] in output.err


def test_an_unsupported_family_is_named_before_the_flags_that_only_it_takes(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "rwkv"}))
    status, output = run("--hf-checkpoint", str(tmp_path), "--time-mix-dim", "128")
    assert status == 2
    assert output.err.index("rwkv") < output.err.index("--time-mix-dim")


def test_planning_needs_neither_torch_nor_the_files_of_a_run(flags_for):
    flags = flags_for("27B", REFERENCE, "--prompt-data /absent --ref-load /absent --custom-config-path /absent")
    code = "import sys; from slimecp.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "plan", *flags], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("flags", "context", "micro_batch", "source"),
    [
        ("--rollout-max-context-len 9000 --rollout-max-response-len 100", 9000, 9000, "--rollout-max-context-len"),
        ("--rollout-max-prompt-len 100 --rollout-max-response-len 900 --micro-batch-size 4", 1000, 4000, "prompt-len"),
        ("--rollout-max-response-len 8192", 10_240, 10_240, "assumed prompt"),
        ("--loss-type sft_loss --rollout-max-prompt-len 7000", 7000, 7000, "--rollout-max-prompt-len"),
        (PACKED, 20_000, 20_000, "--max-tokens-per-gpu"),
        (f"{PACKED} --rollout-max-context-len 4096", 4096, 20_000, "--rollout-max-context-len"),
        (f"{PACKED} --rollout-max-context-len 50000", 50_000, 50_000, "--rollout-max-context-len"),
        ("--seq-length 16384", 16_384, 16_384, "--seq-length"),
        ("", 262_144, 262_144, "no flag gives one"),
    ],
)
def test_the_context_that_flags_imply(config_for, flags, context, micro_batch, source):
    plan = make_plan(config_for("0.8B", "--recompute-granularity full", flags))
    assert (plan.context.length, plan.work.micro_batch_tokens) == (context, micro_batch)
    assert source in plan.context.source


@pytest.mark.parametrize("flags", ["", "--micro-batch-size 2", "--use-dynamic-batch-size --max-tokens-per-gpu 1024"])
def test_the_longest_context_fits_and_a_longer_one_does_not(config_for, flags):
    def plan(*more):
        return make_plan(config_for("27B", REFERENCE, flags, *more))

    longest = plan().longest_context
    assert plan("--rollout-max-context-len", longest).fits
    assert not plan("--rollout-max-context-len", longest + 1024).fits


def test_the_reference_model_and_offloaded_state_are_on_the_host(config_for):
    plain, loaded = (
        make_plan(config_for("4B", ONE_GPU, flags)).stages[0] for flags in ("", "--use-kl-loss --optimizer-cpu-offload")
    )
    backward = plain.phases["backward"]
    assert (plain.host_bytes, loaded.host_bytes) == (0, backward.weights + backward.optimizer)
    assert loaded.phases["backward"] == replace(backward, optimizer=0)


def test_a_colocated_engine_counts_in_full_unless_the_two_take_turns(config_for):
    def phases(flags):
        shared = "--colocate --sglang-mem-fraction-static 0.5 --rollout-max-context-len 4096"
        return make_plan(config_for("4B", shared, flags)).stages[0].phases

    turns = phases("")
    assert turns["weight_sync"].weights == 0 < turns["backward"].engine < 4 * GIB
    assert turns["weight_sync"].engine > turns["backward"].weights
    assert phases("--no-offload-rollout")["backward"].engine >= 40 * GIB
    generation = phases("--no-offload-train")["generation"]
    assert generation.engine >= 40 * GIB
    assert generation.weights == turns["backward"].weights


@pytest.mark.parametrize(
    ("device", "card", "flags", "level", "words"),
    [
        ("cuda", None, "", logging.WARNING, ("RUN OUT OF GPU MEMORY", "of 80 GiB", "--recompute-granularity auto")),
        ("cuda", 288 * GIB, "", logging.INFO, ("of 288 GiB",)),
        ("cuda", 288 * GIB, "--gpu-memory-gib 40", logging.WARNING, ("of 40 GiB",)),
        ("cpu", 288 * GIB, "--fp32 --gpu-memory-gib 90", logging.INFO, ("for bf16 GPUs", "of 90 GiB")),
    ],
)
def test_the_summary_at_start(config_for, caplog, device, card, flags, level, words):
    with caplog.at_level(logging.INFO, planner.__name__), mock.patch.object(planner, "card_bytes", lambda: card):
        log_plan_summary(replace(config_for("4B", ONE_GPU, flags), device=device))
    (record,) = caplog.records
    assert record.levelno == level
    assert all(word in record.message for word in (*words, f"{make_plan(config_for('4B', ONE_GPU)).peak / GIB:.1f}"))


def test_the_summary_never_stops_a_job(config_for, caplog):
    log_plan_summary(config_for("4B", "--colocate --sglang-mem-fraction-static most"))
    assert "No memory plan" in caplog.text
