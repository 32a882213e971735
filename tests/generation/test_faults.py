"""Bad plugins and bad engines end in recovery or in an error that names them."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.scripted_engine import Reply
from slimecp.errors import JobError

GENERATOR = """
    async def generate(args, sample, params):
        sample.tokens, sample.response_length, sample.status = [1, 2, 3], 2, Sample.Status.COMPLETED
        if sample.index == 2:
            {fault}
        return sample
"""


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("return float('nan')", "the reward is nan"),
        ("return float('inf')", "the reward is inf"),
        ("return None", "the reward is None"),
        ("return '1'", "the reward is '1'"),
        ("return {'score': 1}", r"keys \['score'\], but --reward-key is None"),
        ("return 1 / 0", r"ZeroDivisionError: division by zero\n  at .*plugin.py:\d+ in reward"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_bad_reward_names_the_plugin_and_the_sample(job, body, problem):
    job.write_plugin(f"async def reward(args, sample):\n    if sample.index == 1: {body}\n    return 0")
    job.engine.script = lambda prompt, request: Reply("a", hang=prompt == "q1")
    with pytest.raises(JobError, match=rf"--custom-rm-path plugin.reward failed on sample 1 .*'q0'.*{problem}"):
        job.open("--custom-rm-path plugin.reward").generate(0)
    assert job.engine.running == 0


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("sample.loss_mask = [1]", "loss_mask has 1 entries, but response_length is 2"),
        ("sample.rollout_log_probs = [0.0] * 3", "rollout_log_probs has 3 entries"),
        ("sample.rollout_log_probs = [0.0, None]", "not a finite number"),
        ("sample.response_length = 3", "must hold a prompt"),
        ("sample.reward = float('nan')", "the reward is nan"),
        ("sample.status = 'completed'", "not a Sample.Status"),
        ("sample.tokens[-1] = 10**7", "token 10000000 is outside the model's vocabulary"),
        ("sample.tokens[0] = -1", "flat list of token ids"),
        ("sample.tokens[1] = 2.5", "flat list of token ids"),
        ("sample.tokens = None", "flat list of token ids"),
        ("sample.loss_mask = [1, 2]", "only 0 and 1"),
        ("sample.loss_mask = 1", "only 0 and 1"),
        ("sample.rollout_log_probs = -0.5", "not a list"),
        ("sample.rollout_log_probs = [0.0, -1e300]", "not a finite number"),
        ("sample.response = None", "response is None, not text"),
        ("sample.metadata = 'note'", "metadata is 'note', not a dict"),
        ("sample.metadata['raw_reward'] = 'high'", "raw_reward.* not a finite number"),
        ("sample.non_generation_time = None", "non_generation_time is None"),
        ("sample.group_index = [1]", "group_index is"),
        ("sample.status, sample.tokens, sample.reward = Sample.Status.ABORTED, [], 0", "must hold a prompt"),
        ("waited = asyncio.Future(); waited.cancel(); await waited", "cancelled"),
        ("asyncio.current_task().cancel(); await asyncio.sleep(0)", "cancelled"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("return None", "it returned None"),
        ("return []", r"it returned \[\]"),
        ("return [Sample(rollout_id=1), Sample(rollout_id=2)]", "share one rollout_id"),
        ("raise KeyError('tool')", "KeyError: 'tool'"),
    ],
)
def test_a_bad_generator_names_the_plugin_and_the_sample(job, fault, problem):
    job.write_plugin(GENERATOR.format(fault=fault))
    with pytest.raises(JobError, match=rf"--custom-generate-function-path plugin.generate .* sample 2 .*{problem}"):
        job.open("--custom-generate-function-path plugin.generate").generate(0)
    rollouts = job.open("--custom-generate-function-path plugin.generate --max-failed-group-share 0.5")
    result = rollouts.generate(0)
    assert (result.metrics["rollout/failed_groups"], len(rollouts.to_sequences(result.samples))) == (1, 4)


def test_a_sample_without_the_log_probs_that_a_correction_needs_fails_its_group(job):
    job.write_plugin(GENERATOR.format(fault="return sample\n        sample.rollout_log_probs = [-1.0, -1.0]"))
    with pytest.raises(JobError, match=r"plugin.generate .* sample 2 .*rollout_log_probs is missing"):
        job.open("--custom-generate-function-path plugin.generate --use-tis").generate(0)


def test_a_bad_group_of_a_rollout_function_leaves_the_loss_and_the_batch_keeps_its_size(job):
    job.write_plugin("""
        def rollout(args, rollout_id, data_source, evaluation=False):
            groups = data_source.get_samples(2)
            for sample in sum(groups, []):
                sample.tokens, sample.response_length, sample.reward = [1, 2], 1, sample.index
            groups[0][1].tokens = [1, 10**7]
            return groups
    """)
    rollouts = job.open("--rollout-function-path plugin.rollout --max-failed-group-share 0.5")
    result = rollouts.generate(0)
    assert result.metrics["rollout/failed_groups"] == 1
    assert [each.mask_total for each in rollouts.to_sequences(result.samples)] == [0, 0, 1, 1]
    with pytest.raises(JobError, match=r"plugin.rollout failed on sample 1 .*vocabulary"):
        job.open("--rollout-function-path plugin.rollout --max-failed-group-share 0.4").generate(0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [("sample.loss_mask = [0] * sample.response_length", "masked"), ("sample.reward = 1", "every advantage is 0")],
)
def test_a_rollout_with_nothing_to_train_on_warns(job, caplog, change, cause):
    job.write_plugin(f"def hook(args, sample): sample.reward = sample.index; {change}")
    rollouts = job.open("--rollout-sample-hook-path plugin.hook")
    rollouts.to_sequences(rollouts.generate(0).samples)
    assert "nothing to train on" in caplog.text and cause in caplog.text


def test_escape_codes_in_a_plugins_error_are_spelt_out(job):
    job.write_plugin(r"def reward(args, sample): raise ValueError('a' + chr(27) + '[2J' + chr(0x9B) + chr(13) + 'é')")
    with pytest.raises(JobError) as raised:
        job.open("--custom-rm-path plugin.reward").generate(0)
    assert r"ValueError: a\x1b[2J\x9b\ré" in str(raised.value)


def test_a_group_reward_of_the_wrong_length_is_named(job):
    job.write_plugin("async def reward(args, samples): return [1.0]")
    with pytest.raises(JobError, match=r"plugin.reward .* got 2 samples and must return as many"):
        job.open("--group-rm --custom-rm-path plugin.reward").generate(0)


def test_a_filter_that_raises_is_named(job):
    job.write_plugin("def keep(args, group): return group[5]")
    with pytest.raises(JobError, match=r"--dynamic-sampling-filter-path plugin.keep .* IndexError"):
        job.open("--dynamic-sampling-filter-path plugin.keep").generate(0)


@pytest.mark.parametrize(("share", "message"), [(0.5, "--max-failed-group-share"), (1, r"failed: \d+")])
def test_a_plugin_that_always_fails_ends_the_job_at_any_share(job, share, message):
    job.write_plugin("async def reward(args, sample): raise ValueError")
    with pytest.raises(JobError, match=message):
        job.open(f"--custom-rm-path plugin.reward --max-failed-group-share {share} --max-sampling-rounds 2").generate(0)


@pytest.mark.parametrize("flags", ["", "--group-rm"])
def test_a_sample_that_the_engine_aborted_is_not_trained_on(job, flags):
    job.engine.script = lambda prompt, request: Reply("a", finish="abort" if prompt == "q0" else "stop")
    result = job.open(flags).generate(0)
    assert result.metrics["rollout/aborted_groups"] == 1
    assert {sample.status.value for sample in result.samples} == {"completed"}


def test_requests_are_retried_until_the_engine_answers(job):
    statuses = itertools.chain([503] * 20, itertools.repeat(200))
    job.engine.script = lambda prompt, request: Reply("a", status=next(statuses))
    assert [sample.response for sample in job.open().generate(0).samples] == ["a"] * 4


@pytest.mark.parametrize(("status", "message"), [(503, "failed 60 times"), (400, "was refused")])
def test_a_request_that_cannot_succeed_ends_the_job_with_the_reply(job, status, message):
    job.engine.script = lambda prompt, request: Reply("no room", status=status)
    with pytest.raises(JobError, match=f"{message}: status {status}: no room"):
        job.open("--rollout-batch-size 1 --n-samples-per-prompt 1").generate(0)


def test_retries_outlast_an_engine_restart(job):
    restarted = threading.Event()

    def restart():
        while len(job.engine.requests) < 100:
            time.sleep(0.01)
        restarted.set()

    job.engine.check_alive = restart
    job.engine.script = lambda prompt, request: Reply("a", status=200 if restarted.is_set() else 503)
    assert len(job.open("--rollout-batch-size 1 --n-samples-per-prompt 1").generate(0).samples) == 1


def test_retries_outlast_a_restart_within_a_sync_and_carry_the_key(job):
    def script(prompt, request):
        job.engine.is_serving = len(job.engine.requests) > 100
        return Reply("a", status=200 if job.engine.is_serving else 503)

    job.engine.script, job.engine.key = script, "job-key"
    assert len(job.open("--rollout-batch-size 1 --n-samples-per-prompt 1").generate(0).samples) == 1
    assert job.engine.headers[-1]["Authorization"] == "Bearer job-key"


def test_a_dead_engine_ends_the_wait(job):
    def check_alive():
        if job.engine.requests:
            raise JobError("engine 3 exited")

    job.engine.check_alive = check_alive
    job.engine.script = lambda prompt, request: Reply(hang=True)
    with pytest.raises(JobError, match="engine 3 exited"):
        job.open().generate(0)


def test_close_cancels_a_rollout_on_another_thread(job):
    job.engine.script = lambda prompt, request: Reply(hang=True)
    rollouts = job.open()
    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(rollouts.generate, 0)
        while job.engine.running < 4:
            time.sleep(0.01)
        rollouts.close()
        with pytest.raises(JobError, match="cancelled"):
            rollout.result(timeout=30)
    assert "rollout-loop" not in [thread.name for thread in threading.enumerate()]
