"""Several training sets, and the skipping of solved prompts, through their flags."""

import json
from collections import Counter

import pytest

from harness.scripted_engine import Reply
from slimecp.cli import main
from slimecp.errors import UsageError

MIXED = "--prompt-data large.jsonl --prompt-weights 3 1 --rollout-shuffle --rollout-batch-size 4 --save run --load run"
GRADED = """
    async def generate(args, sample, sampling_params):
        calls.append(sample.prompt)
        sample.tokens, sample.response_length, sample.status = [1, 2, 3], 2, Sample.Status.COMPLETED
        sample.reward = int(sample.prompt in args.solved or sample.index % 2)
        return sample

    def seven(args, sample):
        return 7
"""


@pytest.fixture
def sets(job):
    job.write_rows("prompts.jsonl", [{"input": f"s{row}", "label": "1"} for row in range(7)])
    job.write_rows("large.jsonl", [{"input": f"l{row}", "label": "2"} for row in range(400)])
    job.engine.script = lambda prompt, request: Reply(r"\boxed{1}")
    return job


def prompts_of(rollouts, ids):
    return [sample.prompt for rollout_id in ids for sample in rollouts.generate(rollout_id).samples[::2]]


@pytest.mark.parametrize("mode", ["", "--partial-rollout", "--fully-async --max-weight-staleness 0"])
def test_sets_are_drawn_by_weight_and_a_resume_repeats_and_skips_nothing(sets, mode):
    def drawn(rollouts, ids):
        for rollout_id in ids:
            yield from prompts_of(rollouts, [rollout_id])
            if rollouts.stream:
                rollouts.stream.weights_updated(rollout_id + 1)

    whole = list(drawn(sets.open(f"{MIXED} {mode}"), range(7)))
    counts = Counter(whole)
    assert [counts[f"s{row}"] for row in range(7)] == [3] * 7 and len(counts) == 14
    first = list(drawn(rollouts := sets.open(f"{MIXED} {mode}"), range(3)))
    rollouts.save(2)
    (rollouts := sets.open(f"{MIXED} {mode}")).load(2)
    assert sorted(first + list(drawn(rollouts, range(3, 7)))) == sorted(whole)


def test_metrics_are_also_logged_by_source(sets):
    metrics = sets.open(MIXED).generate(0).metrics
    assert [metrics[f"rollout/source/{name}/share"] for name in ("prompts", "large")] == [0.75, 0.25]
    assert [metrics[f"rollout/source/{name}/raw_reward"] for name in ("prompts", "large")] == [1, 0]


def test_without_weights_an_epoch_serves_every_row_once(sets):
    rollouts = sets.open("--prompt-data large.jsonl@[:13] --rollout-batch-size 4", length="--num-epoch 1")
    assert len(set(prompts_of(rollouts, range(rollouts.config.rollout.num_rollout)))) == 20


def test_a_file_gives_each_set_its_keys_grader_generator_and_limit(sets, capsys):
    sets.write_plugin(GRADED)
    sets.write_rows("other.jsonl", [{"q": "own keys", "a": r"\boxed{1}"}])
    datasets = {
        "keys": {"path": "other.jsonl", "input_key": "q", "label_key": "a", "rm_type": "f1", "max_response_len": 20},
        "grader": {"path": "prompts.jsonl"},
        "generator": {"path": "large.jsonl", "custom_generate_function_path": "plugin.generate"},
    }
    (sets.folder / "sets.yaml").write_text(json.dumps({"defaults": {"weight": 1}, "datasets": datasets}))
    (sets.folder / "own.yaml").write_text("solved: [l0]\nprompt_data:")
    flags = (
        "--prompt-config sets.yaml --custom-config-path own.yaml --rollout-batch-size 3 --custom-rm-path plugin.seven"
    )
    samples = sets.open(flags).generate(0).samples[::2]
    assert {each.source: (each.prompt, each.reward) for each in samples} == {
        "keys": ("own keys", 1),
        "grader": ("s0", 7),
        "generator": ("l0", 1),
    }
    assert sorted(each["sampling_params"]["max_new_tokens"] for each in sets.engine.requests) == [20, 20, 32, 32]
    assert main(["data", "--prompt-config", "sets.yaml", "--json"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 408


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt-data large.jsonl --prompt-weights 1 2 3", "has 3 values, but --prompt-data gives 2 sets"),
        ("--prompt-weights 1 2", "has 2 values"),
        ("--prompt-data large.jsonl --prompt-weights 1 0", "must be above 0"),
        ("--prompt-data absent.jsonl", "absent.jsonl: no such file"),
        ("--prompt-data unlabelled.jsonl", "unlabelled.jsonl, row 1"),
        ("--prompt-config sets.yaml", "exclude each other"),
    ],
)
def test_mistakes_are_named_before_anything_starts(sets, flags, message):
    sets.write_rows("unlabelled.jsonl", [{"input": "q"}])
    with pytest.raises(UsageError, match=message):
        sets.open(flags)


def test_solved_prompts_rest_are_tried_again_and_resume_so(sets):
    sets.write_plugin(GRADED)
    (sets.folder / "own.yaml").write_text("solved: [s0]")
    flags = "--custom-generate-function-path plugin.generate --custom-config-path own.yaml --rollout-batch-size 1"
    flags += " --skip-solved-after 2 --skip-solved-epochs 1 --save run --load run"
    rollouts = sets.open(flags, length="--num-rollout 40")
    first = prompts_of(rollouts, range(14))
    rollouts.save(13)
    (rollouts := sets.open(flags, length="--num-rollout 40")).load(13)
    result = rollouts.generate(14)
    assert (result.metrics["rollout/skipped_prompts"], result.metrics["rollout/skipped_tokens"]) == (1, 4)
    epoch = [f"s{row}" for row in range(7)]
    drawn = [*first, result.samples[0].prompt, *prompts_of(rollouts, range(15, 33))]
    assert drawn == [*epoch, *epoch, *epoch[1:], *epoch, *epoch[1:]]
