"""What the report of a real job shows of its flags, interruptions, groups and time."""

import json
import re
import shutil
from pathlib import Path

import pytest

from harness.jobs import write_rows
from harness.local_job import run_locally
from harness.scripted_engine import Reply
from harness.shapes import qwen35_shapes
from slimecp.cli import main
from slimecp.config import parse_config
from slimecp.config.redaction import redacted
from slimecp.errors import UsageError
from slimecp.tracking.report import follow, write_report
from tests.tracking.test_report import REWARD, Page, rollouts, write_run

FLAGS = """
    --device cpu --actor-num-gpus-per-node 1 --label-key label --custom-rm-path hooks.grade
    --prompt-data easy.jsonl --prompt-data hard.jsonl --rollout-batch-size 2 --n-samples-per-prompt 2
    --num-steps-per-rollout 2 --wandb-always-use-train-step --rollout-max-response-len 16 --save run --load run
    --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
    --custom-megatron-before-train-step-hook-path hooks.die_once --save-interval 1 --lr-decay-style constant
    --eval-prompt-data held easy.jsonl --eval-interval 2
    --wandb-key KEY-1 --sglang-api-key KEY-2 --rm-url http://user:KEY-3@127.0.0.1/ --train-env-vars {"A":"KEY-4"}
    --sglang-model-loader-extra-config {"s3":{"Secret-Key":"KEY-5"}} --sglang-otlp-traces-endpoint http://127.0.0.1/?token=KEY-6
"""
HOOKS = """
from pathlib import Path
from slimecp.errors import TrainerLost

async def grade(args, sample):
    sample.metadata["api_key"] = "KEY-7"
    return 1.0 if sample.prompt == "solved" else float(sample.index % 2)

def die_once(args, rollout_id, *_):
    if rollout_id == 3 and not Path("died").exists():
        Path("died").touch()
        raise TrainerLost("rank 0 <died>")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, checkpoint):
    """Two rollouts, a resume at another learning rate, and a restart in the fourth."""
    folder = tmp_path_factory.mktemp("debugging")
    (folder / "hooks.py").write_text(HOOKS)
    write_rows(folder / "easy.jsonl", [{"input": text, "label": "1"} for text in ("solved", "easy")])
    write_rows(folder / "hard.jsonl", [{"input": "hard", "label": "1"}])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        logs = [
            run_locally(FLAGS, "--hf-checkpoint", checkpoint("llama"), *more.split(), script=lambda *_: Reply("so"))
            for more in (
                "--num-rollout 2 --lr 0.001",
                "--num-rollout 5 --lr 0.002 --profile-dir traces --profile-step-start 2 --profile-step-end 4",
            )
        ]
    return Page(write_report([folder / "run"])), "".join(logs), folder


def dots(figure):
    return re.findall(r"<circle.*?<title>(.*?): (.*?)</title>", figure)


@pytest.mark.slow
def test_rollouts_have_the_consoles_numbers(run):
    page, log, _ = run
    in_console = re.findall(r"rollout (\d+)/\d+ \| reward", log)
    assert in_console == [number for number, _ in dots(page.figure("Reward"))] == list("12345")
    assert re.findall(r"<summary>Rollout (\d+)", page.source) == in_console
    assert [number for number, _ in dots(page.figure("Evaluation: held"))] == list("0245")


@pytest.mark.slow
def test_interruptions_are_marked_with_what_changed(run):
    page = run[0]
    for title in ("Reward", "Loss"):
        resume, restart = re.findall(r'class="mark".*?<title>(.*?)</title>', page.figure(title), re.DOTALL)
        assert resume.startswith("Resumed after rollout 2\n") and "--lr: 0.001 -&gt; 0.002" in resume
        assert restart == "Trainer restarted, and went on after rollout 3\nrank 0 &lt;died&gt;"
    assert "Trainer restarted, and went on after rollout 3\nrank 0 <died>\n" in page.text
    titles = re.findall("<figcaption>([^<]*)", page.source)
    assert titles[titles.index("Loss") + 1] == "Learning rate"
    assert [value for _, value in dots(page.figure("Learning rate"))] == ["0.001"] * 4 + ["0.002"] * 6


@pytest.mark.slow
def test_the_flags_are_listed_and_no_key_is_kept(run):
    page, _, folder = run
    for row in ("--lr\n0.002\n", "--wandb-key\n***\n", "--sglang-api-key\n***\n", "--eps-clip\n0.2\n"):
        assert row in page.text
    files = [path for path in (folder / "run").rglob("*") if path.suffix in (".html", ".json", ".jsonl")]
    assert not [path for path in files if "KEY-" in path.read_text()]


@pytest.mark.slow
def test_a_group_is_shown_with_its_advantages_beside_one_that_was_dropped(run):
    page = run[0]
    group = re.search(r'<h4>One prompt.*?<div class="group">(.*?)<h4>', page.source, re.DOTALL)
    assert re.findall("<b>(.*?)</b>", group[1]) == ["Reward 1 · advantage +0.707", "Reward 0 · advantage -0.707"]
    assert group[0].count("<dt>Prompt") == 1
    assert re.search(r"A group dropped for zero_std_1.0 \n1 shown · rewards 1, 1\n(.*\n){6}solved\n", page.text)


@pytest.mark.slow
def test_sets_engines_and_time_are_charted_and_the_chosen_rollouts_traced(run):
    page, _, folder = run
    assert sorted(re.findall(r">(\w+): last", page.figure("Share of the batch by set"))) == ["easy", "hard"]
    assert len(dots(page.figure("Tokens generated per second"))) == 5
    parts = re.findall(r">(\w+) <b>", page.figure("Where the time went"))
    assert parts[:6] == ["generation", "training", "packing", "sync", "saving", "evaluation"]
    assert sorted(path.name for path in (folder / "traces").iterdir()) == [f"rollout{n}-rank0.json.gz" for n in (2, 3)]


@pytest.mark.slow
def test_compared_runs_list_the_flags_that_differ(run, tmp_path):
    ours = run[2] / "run"
    first_launch = (ours / "metrics.events.jsonl").read_text().splitlines()[0]
    (write_run(tmp_path / "other", rollouts([0])) / "metrics.events.jsonl").write_text(first_launch + '\n{"torn')
    differing = Page(write_report([ours, tmp_path / "other"], tmp_path)).text.partition("Flags that differ")[2]
    differing = differing.partition(" given\n")[0]
    assert "--lr\n0.002\n0.001\n" in differing and "--label-key" not in differing


def test_generation_that_overlaps_training_counts_only_while_it_was_waited_for(tmp_path):
    times = {"perf/step_time": 10, "perf/rollout_time": 9, "perf/train_time": 6, "perf/update_weights_time": 1}
    figure = Page(write_report([write_run(tmp_path, [{"rollout/step": 0, **times}])])).figure("Where the time went")
    assert re.findall(r">(\w+) <b>(\d+)%", figure) == [("generation", "30"), ("training", "60"), ("sync", "10")]


@pytest.mark.parametrize("name", ["released_run", "released_run_bb4901f"])
def test_the_files_of_earlier_releases_report(tmp_path, name):
    for file in (Path(__file__).parents[1] / "end_to_end" / name).glob("metrics*.jsonl"):
        shutil.copy(file, tmp_path)
    page = Page(write_report([tmp_path]))
    assert dots(page.figure("Reward"))[0][0] == "1" and re.search(r"Rollout 1\n.*?Prompt\n", page.text, re.DOTALL)
    assert page.figure("Where the time went")


def test_following_waits_for_metrics_and_keeps_the_page_current(tmp_path, monkeypatch, capsys):
    page, seen = tmp_path / "report.html", []

    def sleep(_):
        seen.append(page.exists() and (len(dots(Page(page).figure("Reward"))), 'content="5"' in page.read_text()))
        if len(seen) == 3:
            raise KeyboardInterrupt
        with (tmp_path / "metrics.jsonl").open("a") as file:
            print(json.dumps({"rollout/step": len(seen), REWARD: 1}), file=file)

    monkeypatch.setattr(follow, "sleep", sleep)
    assert main(["report", str(tmp_path), "--follow", "--interval", "5"]) == 130
    assert seen == [False, (1, True), (2, True)] and "refresh" not in page.read_text()
    assert capsys.readouterr().out == f"{page}\n"
    assert main(["report", str(tmp_path / "typo"), "--follow"]) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--profile-step-end 3", "needs --profile-step-start"),
        ("--profile-step-start 3 --profile-step-end 3", "must be above"),
        ("--profile-step-start 5", "below --num-rollout 5"),
    ],
)
def test_steps_that_cannot_be_traced_are_refused(tmp_path, flags, message):
    flags += f" --hf-checkpoint {qwen35_shapes(tmp_path, '0.8B')} --num-rollout 5 --profile-dir {tmp_path}"
    with pytest.raises(UsageError, match=message):
        parse_config(flags.split(), "plan")


def test_only_secrets_are_redacted():
    plain = {"input_key": "q", "max_tokens": 3, "text": '{"a":1}', "url": "https://example.org/a@b?page=2"}
    assert redacted(plain) == plain
    hidden = {"headers": [{"Authorization": "Bearer k"}], "HF_TOKEN": "k", "url": "s3://u:p@host/?x=1&api-key=k&y=2"}
    assert redacted(hidden) == {
        "headers": [{"Authorization": "***"}],
        "HF_TOKEN": "***",
        "url": "s3://***@host/?x=1&api-key=***&y=2",
    }
