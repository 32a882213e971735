import pytest

from tests.config.conftest import parse, refusal

CUSTOM = "--custom-config-path file.yaml"
EVAL = "--eval-interval 1 --eval-config file.yaml"


@pytest.fixture
def file(workspace):
    return workspace / "file.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_custom_keys_override_flags_and_reach_plugins(file, encoding):
    text = "lr: 3e-6\r\nmax_turns: 4\r\ntolerance: 1e-6\r\nid: '1e3'\r\nrollout_batch_size: 16\r\nsglang_dp_size: 2\r\n"
    file.write_text(text, encoding)
    config = parse(f"--lr 1 {CUSTOM}")
    assert config.custom == {"max_turns": 4, "tolerance": 1e-6, "id": "1e3"}
    assert (config.optimizer.lr, config.rollout.over_sampling_batch_size) == (3e-6, 16)
    assert config.engine.server_args == ("--sglang-dp-size", "2")
    assert config.flat()["max_turns"] == 4
    assert "overrides the command line: lr = 3e-06" in config.notices[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [1", "line 1"),
        ("- a", "not a list"),
        ("a: !!python/name:math.pi", "could not determine a constructor"),
        ("lr: fast", "lr must be a finite number"),
        ("use_tis: maybe", "use_tis must be true or false"),
        ("seed:", "seed needs a value"),
        ("eps-clip: 0.1", "with underscores"),
        ("fp16: true", "--fp16 is refused"),
        ("on: 1", "is not text"),
        ("a: " + "[" * 600 + "]" * 600, "nested too deeply"),
        ("a: &a [" + "*a, " * 50 + "]", "expands to more than"),
        ("a: 1\nb: 2\na: 3", "the key 'a' is repeated (line 3"),
    ],
    ids=range(12),
)
def test_bad_custom_files_are_named(file, text, message):
    file.write_text(text)
    assert message in refusal(CUSTOM)


def test_a_missing_custom_file_is_named(file):
    assert refusal(CUSTOM) == f"--custom-config-path {file}: No such file or directory"


@pytest.mark.parametrize(
    "datasets",
    [
        "[{name: a, path: prompts.jsonl}, {name: b, path: 'prompts.jsonl@[1:]', top_p: 0.5, rm_type: f1}]",
        "{a: {path: prompts.jsonl}, b: {path: 'prompts.jsonl@[1:]', top_p: 0.5, rm_type: f1}}",
    ],
)
def test_a_dataset_beats_the_defaults_which_beat_the_flags(file, workspace, datasets):
    file.write_text(f"eval:\n  defaults: {{top_p: 0.7, stop: END}}\n  datasets: {datasets}")
    a, b = parse(f"{EVAL} --eval-top-p 0.9 --rollout-temperature 0.6 --label-key answer").eval.datasets
    assert (a.name, a.top_p, a.temperature, a.label_key, a.stop, a.rm_type) == ("a", 0.7, 0.6, "answer", ("END",), None)
    assert (b.path, b.top_p, b.max_response_len, b.rm_type) == (f"{workspace}/prompts.jsonl@[1:]", 0.5, 64, "f1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs `datasets`"),
        ("datasets: [{path: a}]", "has no `name`"),
        ("datasets: {a: {}}", "has no `path`"),
        ("datasets: {a: {path: a, temprature: 1}}", "did you mean temperature?"),
        ("datasets: {a: {path: a, top_p: 2}}", "dataset 'a': top_p must be at most 1"),
        ("datasets: [{name: a, path: b}, {name: a, path: c}]", "twice"),
        ("datasets:\n- name: a\n  path: b\n  name: c\n  path: d", "the key 'name' is repeated (line 4"),
        ("datasets: {a: {path: '${oc.env:NO_SUCH_VARIABLE}'}}", "'NO_SUCH_VARIABLE' not found"),
    ],
)
def test_bad_eval_files_are_named(file, text, message):
    file.write_text(text)
    assert message in refusal(EVAL)


def test_an_eval_file_may_use_the_environment_its_own_keys_and_anchors(file, workspace, monkeypatch):
    monkeypatch.setenv("DATA", str(workspace))
    file.write_text(
        "datasets:\n  a: &a\n    path: ${oc.env:DATA}/prompts.jsonl\n    top_p: ${oc.env:NO_SUCH_VARIABLE,0.5}\n"
        "    top_k: 3\n  b:\n    <<: *a\n    top_k: 4\n    max_response_len: ${datasets.a.top_k}\n"
    )
    _, b = parse(EVAL).eval.datasets
    assert (b.path, b.top_p, b.top_k, b.max_response_len) == (f"{workspace}/prompts.jsonl", 0.5, 4, 3)


def test_eval_sets_on_the_command_line():
    assert [each.name for each in parse("--eval-interval 1 --eval-prompt-data prompts.jsonl").eval.datasets] == ["aime"]
    assert "NAME PATH pairs" in refusal("--eval-interval 1 --eval-prompt-data a prompts.jsonl b")


def multiplied(first, line, levels=12):
    """Each line holds the one before it ten times."""
    return "\n".join([f"k0: {first}", *(line(number, number - 1) for number in range(1, levels))])


@pytest.mark.parametrize(
    "text",
    [
        multiplied("text", lambda n, last: f"k{n}: '" + f"${{k{last}}}" * 10 + "'"),
        multiplied("x" * 100_000, lambda n, last: f"k{n}: '" + f"${{k{last}}}" * 100 + "'", levels=4),
        multiplied("[1]", lambda n, last: f"k{n}: [" + f"'${{k{last}}}', " * 10 + "]"),
        multiplied("&k0 " + "x" * 100_000, lambda n, last: f"k{n}: &k{n} [" + f"*k{last}, " * 10 + "]", levels=5),
    ],
    ids=["text", "long-text", "lists", "aliases"],
)
def test_a_file_that_expands_past_the_limits_is_refused(file, text):
    file.write_text(text)
    assert "expand" in refusal(EVAL)


def test_merges_of_merges_stay_small(file):
    file.write_text(multiplied("&k0 {a: 1}", lambda n, last: f"k{n}: &k{n} {{<<: [" + f"*k{last}, " * 10 + "], b: 2}"))
    assert parse(CUSTOM).custom["k11"] == {"a": 1, "b": 2}
