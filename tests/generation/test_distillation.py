"""Teachers: servers, plugins and folders, and the ones that are refused."""

import json
import shutil

import pytest
from aiohttp import web

from harness.scripted_engine import Reply, ScriptedEngine
from slimecp.batch import TEACHER_LOG_PROBS
from slimecp.errors import JobError, UsageError

MODULE = "slime.rollout.on_policy_distillation"
SERVED = (
    f"--use-opd --opd-type sglang --custom-rm-path {MODULE}.reward_func "
    f"--custom-reward-post-process-path {MODULE}.post_process_rewards"
)


class Teacher(ScriptedEngine):
    """Gives token t the log-prob -t / scale."""

    scale, token_shift, window = 8, 0, None

    async def _generate(self, http_request):
        self.requests.append(request := await http_request.json())
        tokens = request.get("input_ids") or [
            each + self.token_shift for each in self.tokenizer.encode(request["text"])
        ]
        items = [[-token / self.scale if position else None, token, None] for position, token in enumerate(tokens)]
        return web.json_response({"meta_info": {"input_token_logprobs": items[: self.window]}})


@pytest.fixture
def teachers(job):
    started = [Teacher(job.tokenizer) for _ in range(2)]
    yield started
    for each in started:
        each.close()


def test_each_sample_is_scored_by_its_teacher_and_evaluation_by_the_grader(job, teachers):
    usual, expert = teachers
    expert.scale = 4
    job.write_rows("prompts.jsonl", [{"input": "a", "label": "1", "metadata": m} for m in ({}, {"opd_teacher": "x"})])
    job.engine.script = lambda prompt, request: Reply(r"\boxed{1}")
    rollouts = job.open(
        f"{SERVED} --rm-url {usual.url}/generate --opd-teacher-urls x={expert.url}/generate "
        "--eval-interval 1 --eval-prompt-data held prompts.jsonl"
    )
    sequences = rollouts.to_sequences(rollouts.generate(0).samples)
    for sequence, scale in zip(sequences, (8, 8, 4, 4), strict=True):
        assert sequence.column(TEACHER_LOG_PROBS).tolist() == (-sequence.tokens[1:] / scale).tolist()
        assert sequence.reward == sequence.raw_reward == 0
    assert usual.requests[-1] == {
        "input_ids": sequences[0].tokens.tolist(),
        "sampling_params": {"temperature": 1.0, "max_new_tokens": 0, "skip_special_tokens": False},
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    assert rollouts.evaluate(0)["eval/held"] == 1


def test_a_server_that_cannot_teach_is_named(job, teachers):
    teacher, flags = teachers[0], f"{SERVED} --rm-url {teachers[0].url}/generate"
    rollouts = job.open(flags)
    teacher.window = 2
    with pytest.raises(JobError, match="finite log-probs for 1 of the 2 response tokens"):
        rollouts.generate(0)
    teacher.window, teacher.token_shift = None, 1
    with pytest.raises(UsageError, match="--rm-url: the teacher has another tokenizer"):
        job.open(flags)
    with pytest.raises(UsageError, match=r"--rm-url: no teacher answers there \(status 404"):
        job.open(flags.removesuffix("generate"))


def test_any_plugin_may_be_the_teacher_and_none_may_be_missing(job):
    job.write_plugin("""
        async def teach(args, sample):
            if sample.index < 4:
                sample.teacher_log_probs = [-1.5] * sample.response_length
            return 1
    """)
    rollouts = job.open("--use-opd --opd-type sglang --custom-rm-path plugin.teach")
    assert rollouts.to_sequences(rollouts.generate(0).samples)[3].column(TEACHER_LOG_PROBS).tolist() == [-1.5] * 2
    with pytest.raises(JobError, match=r"sample 4.*teacher_log_probs is missing, which --opd-type sglang needs"):
        rollouts.to_sequences(rollouts.generate(1).samples)


def swap_two_tokens(tokenizer):
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("tokenizer.json", swap_two_tokens, "has another tokenizer: 'a' is token"),
        (
            "config.json",
            lambda config: config["rope_parameters"].update(rope_theta=5),
            "differs from the student in rope",
        ),
        ("config.json", lambda config: config.update(max_position_embeddings=99), None),
    ],
)
def test_the_trainers_teacher_must_match_the_student(job, file, edit, message):
    path = shutil.copytree(job.model, job.folder / "teacher") / file
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    flags = "--use-opd --opd-type megatron --opd-teacher-load teacher"
    if message is None:
        assert job.open(flags).dataset_size == 10
    else:
        with pytest.raises(UsageError, match=message):
            job.open(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use-opd", "needs --opd-type"),
        ("--use-opd --opd-type megatron", "needs --opd-teacher-load"),
        ("--use-opd --opd-type megatron --opd-teacher-load absent", "--opd-teacher-load 'absent': no such folder"),
        ("--use-opd --opd-type megatron --opd-teacher-load .", "holds neither"),
        ("--use-opd --opd-type sglang --opd-teacher-load .", "needs --use-opd --opd-type megatron"),
        ("--use-opd --opd-type sglang --loss-type sft_loss", "--use-opd changes advantages"),
        ("--use-opd --opd-type sglang", "nothing fills teacher_log_probs"),
        ("--use-opd --opd-type sglang --opd-teacher-urls host:1", "takes pairs"),
        (SERVED, "needs --rm-url"),
        (SERVED.removeprefix("--use-opd"), "gives every sample the reward 0"),
    ],
)
def test_mistaken_flags(job, flags, message):
    with pytest.raises(UsageError, match=message):
        job.open(flags)
