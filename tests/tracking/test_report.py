import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.shapes import qwen35_shapes
from slimecp.cli import main
from slimecp.config import parse_config
from slimecp.data.tokenizer import checkpoint_tokenizer
from slimecp.sample import Sample
from slimecp.tracking import Tracker
from slimecp.tracking.report import write_report
from slimecp.tracking.report.charts import line_chart
from slimecp.tracking.report.runs import Curve, read_runs
from slimecp.tracking.samples_file import append_samples

REWARD, DROPS = "rollout/raw_reward", "rollout/dynamic_filter/drop_zero_std_0"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.source = path.read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def figure(self, title):
        return next(
            part for part in re.findall("(?s)<figure>.*?</figure>", self.source) if f"<figcaption>{title}" in part
        )


def write_run(folder, records):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def rollouts(rewards, start=0):
    return [{"rollout/step": step, REWARD: reward} for step, reward in enumerate(rewards, start)]


def points(folder, metric):
    return read_runs([folder])[0].curves[metric].points


@pytest.fixture
def config(tmp_path, tmp_path_factory):
    model = qwen35_shapes(tmp_path_factory.mktemp("model"), "0.8B")
    return parse_config(["--hf-checkpoint", str(model), "--metrics-file", str(tmp_path / "metrics.jsonl")], "plan")


def test_a_tracked_run_gets_every_chart(config, tmp_path, capsys):
    with Tracker(config) as tracker:
        tracker.log({"eval/step": 0, "eval/held_out": 0.25, "eval/held_out-truncated_ratio": 0.0})
        for step in range(4):
            tracker.log({"rollout/step": step, REWARD: step / 4, "rollout/response_lengths": 90_000 + step})
            tracker.log({"train/step": step, "train/grad_norm": 2.0, "train/train_rollout_logprob_abs_diff": 3e-6})
            tracker.log({"rollout/step": step, "perf/rollout_time": 3.0 + step, "perf/step_time": 9.0, "mine/x": 1})
            tracker.log({"rollout/step": step, "memory/optimizer_peak_gib": 20.0 - step})
        tracker.log({"rollout/step": 3, "perf/save_model_time": 8.0, DROPS: 5})
        tracker.log({"eval/step": 3, "eval/held_out": 0.875})
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"

    page = Page(tmp_path / "report.html")
    assert "0.25 → 0.875" in page.text
    assert page.text.count("Evaluation: ") == 1
    for title, last in [("Reward", "0.75"), ("Mean response", "90,003"), ("Log-prob gap", "3e-6"), ("mine/x", "1")]:
        assert f"last <b>{last}</b>" in page.figure(title)
    assert re.findall("<title>(.*?)</title>", page.figure("Groups dropped")) == ["1: 0", "2: 0", "3: 0", "4: 5"]
    bars = r"<th>(\w+)</th>.*?</i>([\d.]+)"
    assert re.findall(bars, page.figure("Time by phase")) == [("rollout", "4.5"), ("save_model", "2")]
    assert re.findall(bars, page.figure("Peak memory")) == [("optimizer", "20")]


def test_model_output_stays_text_and_the_page_fetches_nothing(config, tmp_path):
    markup = '</dd><script>alert(1)</script><img src="x.png"><!-- &amp;'
    with Tracker(config) as tracker:
        tracker.log({"rollout/step": 0, f"{DROPS}{markup}": 1})
        tracker.log({"eval/step": 0, 'eval/"><img src=x>': 1})
    sample = Sample(prompt=[{"role": "user", "content": markup}], response=f"{markup}\ud83d", label=markup, reward=1)
    append_samples(config, 0, [sample])
    page = Page(write_report([tmp_path]))
    for text in (f"user: {markup}\n", f"{markup}?\n", f"\n{markup}\n", "Reward 1\n"):
        assert text in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    assert not any(attributes.keys() & {"src", "href"} for _, attributes in page.tags)
    assert "url(" not in page.source


def test_a_few_whole_samples_are_kept_from_worst_to_best(config, tmp_path):
    write_run(tmp_path, rollouts([0]))
    config = replace(config, reward=replace(config.reward, reward_key="score"))
    samples = [Sample(response=f"start{'x' * 100_000}end", reward={"score": i * 7 % 10}) for i in range(10)]
    for rollout_id in (0, 1, 2, 1):
        append_samples(config, rollout_id, samples)
    kept = read_runs([tmp_path])[0].samples
    assert list(kept) == [0, 1]
    assert [sample["reward"] for sample in kept[1]] == [0, 3, 6, 9]
    page = Page(write_report([tmp_path]))
    assert f"100,008 characters</small><span>start{'x' * 395} … {'x' * 397}end</span></summary>" in page.source
    assert f"\n{samples[0].response}\n" in page.text


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_sample_shows_its_turns_its_mask_and_its_metadata(config, tmp_path, checkpoint, has_tokenizer):
    write_run(tmp_path, rollouts([0]))
    tokenizer = checkpoint_tokenizer(str(checkpoint("qwen3")), False)
    if has_tokenizer:
        config = replace(config, checkpoint=replace(config.checkpoint, hf_dir=checkpoint("qwen3")))
    turns = ["<|im_start|>system\ns<|im_end|>\n", "<|im_start|>user\nq<|im_end|>\n"]
    sample = Sample(prompt="".join(turns), tokens=tokenizer.encode("".join(turns)), metadata={"task": "<b>é"})
    sample.reward = {"style": 0.25}
    for text, trained in (("call", True), ("<i>tool", False), ("end", True)):
        tokens = tokenizer.encode(text)
        sample.append_response_tokens(
            tokens=tokens, log_probs=[0.0] * len(tokens) * trained, trainable=trained, text=text
        )
    append_samples(config, 0, [sample])
    page = Page(write_report([tmp_path]))
    assert "\n".join(turns) in page.text
    marked = "4 tokens, trained\ncall\n7 tokens, masked: not trained\n<i>tool\n3 tokens, trained\nend"
    for text in (marked if has_tokenizer else "4 trained, 7 masked, 3 trained", '"task": "<b>é"', '"style": 0.25'):
        assert text in page.text


def test_evaluation_samples_are_placed_like_their_scores_and_undone_by_a_resume(config, tmp_path):
    write_run(tmp_path, rollouts([0]))
    for step, eval_set in [(0, "a"), (0, None), (0, "a"), (1, None), (1, "a"), (1, None)]:
        append_samples(config, step, [Sample(response=f"from {eval_set}")], eval_set)
    assert list(read_runs([tmp_path])[0].eval_samples["a"]) == [0, 1]
    assert "Evaluation on a, rollouts done: 1\nNo reward\n" in Page(write_report([tmp_path])).text


def test_a_samples_file_of_version_1_opens_and_can_be_appended_to(config, tmp_path):
    old = {
        "prompt": "user: q",
        "response": "old",
        "label": "7",
        "reward": 1.0,
        "response_length": 3,
        "status": "completed",
    }
    line = {"format_version": 1, "time": 1.0, "rollout_id": 0, "samples": [old]}
    (write_run(tmp_path, rollouts([0])) / "metrics.samples.jsonl").write_text(json.dumps(line) + "\n")
    append_samples(config, 1, [Sample(response="new")])
    text = Page(write_report([tmp_path])).text
    assert "Reward 1\n \n3 tokens · completed\nPrompt\nuser: q\nResponse\nold\nLabel\n7\n" in text
    assert "Response\nnew\n" in text


def test_the_mean_and_the_longest_length_count_the_same_tokens_and_newer_metrics_have_titles(tmp_path):
    titles = {
        "rollout/response_len/mean": "Mean response length, tokens",
        "rollout/response_len/max": "Longest response, tokens",
        "rollout/raw_reward_unfiltered": "Reward before filtering",
        "rollout/reward/style": "Reward part: style",
        "eval/a/reward/acc": "Reward part on a: acc",
        "perf/non_generation_time/mean": "Mean seconds of a sample outside",
        "perf/actor_train_mfu": "Model FLOPs",
        "rollout/fully_async/max_staleness": "Largest staleness",
        "train/critic-value_loss": "Critic",
        "health/trainer_restarts": "Restarts so far: trainer",
    }
    write_run(tmp_path, [{"rollout/step": 0, "rollout/response_lengths": 9, **dict.fromkeys(titles, 2)}])
    page = Page(write_report([tmp_path]))
    for metric, title in titles.items():
        assert metric in page.figure(title)


def test_samples_never_end_a_job(config, tmp_path, caplog):
    append_samples(replace(config, tracking=replace(config.tracking, metrics_file=None)), 0, [Sample()])
    assert not list(tmp_path.iterdir())
    (write_run(tmp_path, []) / "metrics.samples.jsonl").mkdir()
    append_samples(config, 0, [Sample(reward=None), Sample(reward={"a": 1})])
    assert "Could not keep the samples" in caplog.text


def test_a_resumed_run_shows_only_what_was_not_undone(tmp_path):
    lost = [{"rollout/step": 3, DROPS: 9}, {"eval/step": 3, "eval/a": 0.9}]
    write_run(tmp_path, [*rollouts([0, 1]), {"eval/step": 1, "eval/a": 0.5}, *rollouts([2, 3], 2), *lost])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"rollout/step": 4, "rollout/raw_re\n' + json.dumps(rollouts([20], 2)[0]) + '\n\x00\x00{"roll')
    run = read_runs([tmp_path])[0]
    assert {metric: curve.points for metric, curve in run.curves.items()} == {
        REWARD: [(0, 0), (1, 1), (2, 20)],
        "eval/a": [(2, 0.5)],
    }
    assert run.unreadable_lines == 2


def test_evaluations_before_and_after_the_first_rollout_are_both_kept(tmp_path):
    write_run(tmp_path, [{"eval/step": 0, "eval/a": 0.1}, *rollouts([0]), {"eval/step": 0, "eval/a": 0.2}])
    assert points(tmp_path, "eval/a") == [(0, 0.1), (1, 0.2)]


def test_values_that_were_not_finite_break_the_line_and_are_counted(tmp_path):
    write_run(tmp_path, [*rollouts([1, 2, None, float("inf"), 3, 4]), {"rollout/step": 5, "note": "text"}, [1]])
    figure = Page(write_report([tmp_path])).figure("Reward")
    assert figure.count("<polyline") == 2
    assert "2 not finite" in figure


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    write_run(tmp_path, rollouts([100 if step == 12_345 else 0 for step in range(20_000)]))
    page = Page(write_report([tmp_path]))
    assert len(page.source) < 20_000
    band = re.search('<polygon points="(.*?)"', page.figure("Reward"))[1]
    top_line = re.findall(r'class="grid" d="M\d+ ([\d.]+)', page.figure("Reward"))[-1]
    assert min(float(corner.split(",")[1]) for corner in band.split()) == float(top_line)


def test_runs_are_overlaid_under_names_that_tell_them_apart(tmp_path, monkeypatch):
    first = write_run(tmp_path / "lr1" / "save", rollouts([0, 1]))
    second = write_run(tmp_path / "lr2" / "save", [*rollouts([2, 3, 4]), {"train/step": 0, "train/loss": 1}])
    monkeypatch.chdir(tmp_path)
    assert main(["report", str(first), "lr2/save/metrics.jsonl", str(second)]) == 0
    page = Page(tmp_path / "report.html")
    assert re.findall(r'class="name (\w+)">(.*?)<', page.source) == [("run0", "lr1/save"), ("run1", "lr2/save")]
    assert re.findall(r'<g class="(\w+)"', page.figure("Reward")) == ["run0", "run1"]
    assert re.findall(r'<g class="(\w+)"', page.figure("Loss")) == ["run1"]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.none() | st.floats(-1e99, 1e99), min_size=1, max_size=5), st.booleans())
def test_every_point_falls_inside_its_chart(values, logarithmic):
    figure = line_chart("t", "m", {0: Curve(points=list(enumerate(values)))}, logarithmic)
    dots = re.findall('cx="(.*?)" cy="(.*?)"', figure)
    assert len(dots) == sum(value is not None for value in values)
    assert all(58 <= float(x) <= 324 and 8 <= float(y) <= 168 for x, y in dots)
    labels = re.findall('class="y".*?>(.*?)<', figure)
    assert 2 <= len(set(labels)) == len(labels) <= 8


@pytest.mark.parametrize(
    ("records", "output", "message"),
    [
        (None, "out.html", "metrics.jsonl: No such file"),
        ([], "out.html", "holds no metrics yet"),
        ([{"format_version": 2}], "out.html", "upgrade slimecp"),
        (rollouts([1]), "metrics.jsonl", "neither a folder nor the name of an .html file"),
        (rollouts([1]), "metrics.jsonl/out.html", "cannot write"),
    ],
)
def test_mistakes_exit_2_with_their_cause(tmp_path, capsys, records, output, message):
    if records is not None:
        write_run(tmp_path, records)
    assert main(["report", str(tmp_path), "-o", str(tmp_path / output)]) == 2
    assert message in capsys.readouterr().err
