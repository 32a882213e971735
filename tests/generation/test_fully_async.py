"""--fully-async through the producer that the training loop uses."""

import gc
import sys
import time
import weakref

import pytest

from harness.scripted_engine import Reply
from slimecp.errors import JobError, UsageError
from slimecp.generation.producer import Producer

SLIMES_SWITCH = "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async"
GATED = """
    from slime.rollout.sglang_rollout import generate as built_in
    closed = {"q1"}
    async def generate(args, sample, params):
        calls.append(sample.prompt)
        while sample.prompt in closed:
            await asyncio.sleep(0.005)
        return await built_in(args, sample, params)
"""
GATED_FLAGS = "--fully-async --custom-generate-function-path plugin.generate"
LAST_IN_FIRST_OUT = """
    class Buffer:
        def __init__(self, input):
            self.items, self.give_back = asyncio.LifoQueue(), input.unused_handler_fn
        async def put(self, item):
            if item.group[0].prompt == "q0" and not calls:
                calls.append(self.give_back(item.prompt_group))
            elif item.group[0].prompt != "q1":
                self.items.put_nowait(item)
        async def get(self, **context):
            return await self.items.get()
        def get_metrics(self):
            return {"rollout/fully_async/mine": 7}
"""


def step(producer, rollout_id):
    """One turn of the loop, without training."""
    rollout = producer.take(rollout_id)
    if producer.is_sync_due(rollout_id):
        with producer.syncing(rollout_id):
            pass
    return rollout


def prompts(*rollouts):
    return [sample.prompt for rollout in rollouts for sample in rollout.samples[::2]]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_slow_group_is_overtaken_and_then_waited_for(job):
    job.write_plugin(GATED)
    with Producer(job.open(f"{GATED_FLAGS} --max-weight-staleness 2"), True) as producer:
        assert "q1" not in prompts(step(producer, 0), step(producer, 1))
        wait_until(lambda: len(job.calls) >= 12)
        sys.modules["plugin"].closed.clear()
        due = step(producer, 2)
    assert "q1" in prompts(due)
    assert due.metrics["rollout/fully_async/max_staleness"] == 2
    assert job.engine.aborts == 0


@pytest.mark.parametrize("switch", ["--fully-async", SLIMES_SWITCH])
def test_filters_group_rewards_and_evaluation_work_under_both_switches(job, switch):
    job.write_plugin("""
        async def reward(args, samples): return [float(sample.index) for sample in samples]
        def keep(args, group): return group[0].prompt != "q0"
        def mark(args, groups): groups[0][0].remove_sample = True
    """)
    rollouts = job.open(
        f"{switch} --max-weight-staleness 0 --group-rm --custom-rm-path plugin.reward --dynamic-sampling-filter-path "
        "plugin.keep --rollout-sample-filter-path plugin.mark --eval-interval 1 "
        "--eval-prompt-data set prompts.jsonl@[:2]"
    )
    with Producer(rollouts, True) as producer:
        rollout = producer.take(0)
        with producer.syncing(0) as pause:
            assert pause == "retract"
        assert rollouts.evaluate(0)["eval/set"] == 0.5
        assert prompts(rollout, producer.take(1)) == ["q1", "q2", "q3", "q4"]
    assert [sample.remove_sample for sample in rollout.samples] == [True, False, False, False]
    assert rollout.metrics["rollout/dynamic_filter/drop_unspecified"] == 1
    assert rollout.metrics["rollout/raw_reward_unfiltered"] == 2.5


def test_a_rollout_function_may_wrap_slimes_stream(job):
    job.write_plugin(
        GATED
        + """
    from slime.rollout.fully_async_rollout import generate_rollout_fully_async
    def rollout(args, rollout_id, data_source, evaluation=False):
        return generate_rollout_fully_async(args, rollout_id, data_source, evaluation)
    """
    )
    flags = "--rollout-function-path plugin.rollout --custom-generate-function-path plugin.generate"
    with Producer(job.open(flags), True) as producer:
        assert "q1" not in prompts(step(producer, 0), step(producer, 1))


@pytest.mark.parametrize("source", ["RolloutDataSourceWithBuffer", "RolloutDataSource"])
@pytest.mark.parametrize("how", ["resume", "rewind"])
def test_after_a_checkpoint_the_untrained_prompts_come_first(job, source, how):
    job.write_rows("prompts.jsonl", [{"input": f"q{row}", "label": "1"} for row in range(40)])
    job.write_plugin(GATED)
    flags = f"{GATED_FLAGS} --max-weight-staleness 2 --save run --data-source-path slime.rollout.data_source.{source}"
    rollouts = job.open(flags, length="--num-epoch 1")
    with Producer(rollouts, True) as producer:
        trained = prompts(step(producer, 0))
        step(producer, 1)  # the job fails before this one is trained
    rollouts.save(0)
    sys.modules["plugin"].closed.clear()
    if how == "resume":
        rollouts = job.open(f"{flags} --load run", length="--num-epoch 1")
        rollouts.load(0)
    else:
        rollouts.rewind(0, "run")
    with Producer(rollouts, True) as producer:
        trained += prompts(*(step(producer, rollout_id) for rollout_id in range(1, 20)))
    assert sorted(trained) == sorted(f"q{row}" for row in range(40))


def test_a_synchronous_job_resumes_from_a_streams_checkpoint(job):
    job.write_plugin(GATED)
    rollouts = job.open(f"{GATED_FLAGS} --max-weight-staleness 1 --save run")
    with Producer(rollouts, True) as producer:
        trained = prompts(producer.take(0))
        rollouts.save(0)
    rollouts = job.open("--load run")
    rollouts.load(0)
    trained += prompts(*(rollouts.generate(rollout_id) for rollout_id in range(1, 5)))
    assert sorted(trained) == [f"q{row}" for row in range(10)]


@pytest.mark.parametrize(("flags", "asynchronous"), [("", False), ("", True), ("--fully-async", True)])
def test_every_mode_frees_a_rollout_and_can_start_over(job, flags, asynchronous):
    rollouts = job.open(f"{flags} --max-weight-staleness 0")
    gc.disable()
    try:
        with Producer(rollouts, asynchronous) as producer:
            samples = [weakref.ref(sample) for sample in producer.take(0).samples]
            wait_until(lambda: not any(sample() for sample in samples))
            job.engine.script = lambda prompt, request: Reply(hang=True)
    finally:
        gc.enable()
    job.engine.script = lambda prompt, request: Reply("a")
    rollouts.rewind(-1, None)
    with Producer(rollouts, asynchronous) as producer:
        assert prompts(step(producer, 0), step(producer, 1)) == ["q0", "q1", "q2", "q3"]


@pytest.mark.parametrize(("handler", "tries"), [("retry", 4), ("drop", 1)])
def test_a_prompt_that_is_always_aborted_is_given_up(job, handler, tries):
    job.engine.script = lambda prompt, request: Reply("a", finish="abort" if prompt == "q0" else "stop")
    rollout = job.open(f"--fully-async --max-weight-staleness 0 --async-unused-samples-handler {handler}").generate(0)
    assert (prompts(rollout), rollout.metrics["rollout/fully_async/aborted_groups_filtered"]) == (["q1", "q2"], tries)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--custom-rm-path plugin.reward", "plugin.reward failed on sample .*--max-failed-group-share"),
        ("--dynamic-sampling-filter-path plugin.keep --max-sampling-rounds 2", "--max-sampling-rounds"),
        ("--data-source-path plugin.Source", "ran dry"),
        ("--custom-async-data-buffer-path plugin.Sieve --max-sampling-rounds 2", "gave no group to train on"),
    ],
)
def test_a_stream_that_cannot_fill_a_batch_says_why(job, flags, message):
    job.write_plugin("""
        from slime.rollout.data_source import RolloutDataSource
        async def reward(args, sample): raise ValueError
        def keep(args, group): return False
        class Source(RolloutDataSource):
            def get_samples(self, count): return []
        class Sieve:
            def __init__(self, input): ...
            async def put(self, item): ...
            async def get(self): await asyncio.Future()
            def get_metrics(self): return {}
    """)
    with pytest.raises(JobError, match=f"(?s){message}"):
        job.open(f"--fully-async {flags}").generate(0)


def test_the_engines_are_watched_between_rollouts(job):
    checks = []

    def check_alive():
        checks.append(1)
        raise JobError("engine 3 exited")

    with Producer(job.open("--fully-async"), True) as producer:
        producer.take(0)
        job.engine.check_alive = check_alive
        wait_until(lambda: checks)
        job.engine.script = lambda prompt, request: Reply(hang=True)
        with pytest.raises(JobError, match="engine 3 exited"):
            for rollout_id in range(1, 9):
                step(producer, rollout_id)


def test_a_users_buffer_chooses_the_groups_and_the_bound_still_holds(job):
    job.write_rows("prompts.jsonl", [{"input": f"q{row}", "label": "1"} for row in range(99)])
    job.write_plugin(LAST_IN_FIRST_OUT)
    rollouts = job.open("--fully-async --max-weight-staleness 1 --custom-async-data-buffer-path plugin.Buffer")
    with Producer(rollouts, True) as producer:
        taken = [step(producer, rollout_id) for rollout_id in range(8)]
    assert "q1" not in prompts(*taken) and len(set(prompts(*taken))) == 16
    assert max(each.metrics["rollout/fully_async/max_staleness"] for each in taken) <= 1
    assert (job.calls, taken[0].metrics["rollout/fully_async/mine"]) == ([None], 7)


@pytest.mark.parametrize("flags", ["--colocate", "--pause-generation-mode abort", "--async-max-concurrent-samples 1"])
def test_flags_that_a_stream_cannot_honour_are_refused(job, flags):
    with pytest.raises(UsageError, match=flags):
        job.open(f"--fully-async {flags}")
