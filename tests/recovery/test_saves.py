"""Whatever ends a job, what it trained is kept."""

import multiprocessing
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from slimecp.cli import main
from slimecp.errors import UsageError
from slimecp.recovery import FolderLock
from slimecp.weights.checkpoint_folder import read_manifest
from slimecp.weights.hf_folder import exported_rollouts
from tests.recovery.conftest import checkpoints
from tests.weights.folders import assert_same_bits, read_tensors

ELEVEN_MINUTE_ROLLOUTS = """
    from types import SimpleNamespace
    from slime.rollout.data_source import RolloutDataSource
    from slimecp.recovery import saves

    now = [0]
    saves.time = SimpleNamespace(monotonic=lambda: now[0])

    def before_step(args, rollout_id, *_):
        now[0] += 11 * 60
        with open("listings.txt", "a") as file:
            print(*sorted(int(path.name[5:]) for path in Path("run").glob("iter_*")), file=file)

    class Source(RolloutDataSource):
        def save(self, rollout_id):
            with open("positions.txt", "a") as file:
                print(rollout_id, self.sample_offset, file=file)
"""


def test_save_alone_keeps_the_final_weights(train):
    train("--save run --num-rollout 2 --save-hf live")
    assert main(["export", "run", "offline"]) == 0
    assert_same_bits(read_tensors(Path("offline")), read_tensors(Path("live")))
    assert checkpoints() == ["01"]
    assert "already holds the checkpoint" in train("--save run --num-rollout 2", status=2)


@pytest.mark.parametrize("flags", ["", "--advantage-estimator ppo"])
def test_safety_checkpoints_roll_and_cost_none_of_the_users(train, flags):
    train(
        f"--save run --num-rollout 9 --save-interval 5 --keep-last-checkpoints 1 {flags}", plugin=ELEVEN_MINUTE_ROLLOUTS
    )
    assert Path("listings.txt").read_text().splitlines() == ["", "", "1", "1", "3", "4", "4", "4 6", "4 6"]
    assert checkpoints() == ["08"] == checkpoints("run_critic" if flags else "run")
    assert [path.name for path in Path("run/rollout").iterdir()] == ["data_state_0000008.msgpack"]


def test_a_source_that_runs_ahead_is_saved_in_time_for_a_safety_checkpoint(train):
    flags = "--save run --num-rollout 5 --data-source-path hooks.Source"
    train(flags, plugin=ELEVEN_MINUTE_ROLLOUTS, asynchronous=True)
    assert Path("positions.txt").read_text().splitlines() == ["1 4", "3 8", "4 10"]


@pytest.mark.parametrize(("before", "status", "saved"), [("SIG_DFL", 129, ["01"]), ("SIG_IGN", 0, ["03"])])
def test_a_hangup_saves_and_ends_the_job_unless_it_runs_under_nohup(train, before, status, saved):
    plugin = """
        def before_step(args, rollout_id, *_):
            if rollout_id == 1:
                signal.raise_signal(signal.SIGHUP)
                Path("holder.txt").write_text(Path("run/.lock").read_text())
    """
    previous = signal.signal(signal.SIGHUP, getattr(signal, before))
    try:
        train("--save run --num-rollout 4", plugin=plugin, status=status)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert checkpoints() == saved
    assert Path("holder.txt").read_text().endswith("is ending") == bool(status)


@pytest.mark.parametrize(
    ("first_bad_step", "saved", "good_steps"),
    [(0, [], None), (9, ["01", "02"], 9), (10, ["01", "03"], 10), (8, ["01"], 8)],
)
def test_steps_that_are_not_finite_end_the_job_with_the_good_ones_saved(train, first_bad_step, saved, good_steps):
    plugin = f"""
        def before_step(args, rollout_id, step_id, model, *_):
            if 4 * rollout_id + step_id == {first_bad_step}:
                for weight in model[0].parameters():
                    weight.register_hook(lambda gradient: gradient if gradient is None else gradient * float("nan"))
    """
    flags = "--save run --num-rollout 9 --num-steps-per-rollout 4 --save-interval 2 --keep-last-checkpoints 1"
    assert "not finite" in train(flags, plugin=plugin, status=1)
    assert checkpoints() == saved  # the weights may have diverged, so they replace no checkpoint
    if saved:
        assert read_manifest(Path(f"run/iter_00000{saved[-1]}")).adam_steps == good_steps


def test_a_failed_export_costs_no_checkpoint_and_is_made_up_for(train):
    flags = "--load run --save run --num-rollout 2 --async-save --save-hf out/model"
    plugin = "def before_step(*_):\n    Path('out').touch()"
    assert "cannot export" in train(flags, plugin=plugin, status=1)
    assert checkpoints() == ["01"]
    Path("out").unlink()
    assert "All 2 rollouts have been trained" in train(flags)
    assert exported_rollouts(Path("out/model")) == 2


def test_an_export_is_never_replaced_by_an_older_one(train):
    plugin = """
        from slimecp.weights.hf_folder import exported_rollouts
        def before_step(args, rollout_id, *_):
            with open("ages.txt", "a") as file:
                print(exported_rollouts(Path("out")), file=file)
            if rollout_id == 3 and not Path("died").exists():
                Path("died").touch()
                raise TrainerLost("it died")
    """
    train("--save-hf out --save-interval 1 --num-rollout 4", plugin=plugin)  # with no checkpoint, it starts again
    assert Path("ages.txt").read_text().split() == ["None", "1", "2", "3", "3", "3", "3", "3"]
    assert "trained on 4 rollouts" in train("--save-hf out --num-rollout 3", status=2)

    train("--save run --num-rollout 4")
    train("--load run --finetune --save stage2 --save-hf out --num-rollout 1")  # a later stage is not older
    train("--load stage2 --save stage2 --save-hf out --num-rollout 2")
    assert exported_rollouts(Path("out")) == 6


@pytest.mark.parametrize("flags", ["", "--async-save", "--advantage-estimator ppo"])
def test_a_save_that_fails_leaves_nothing_behind_and_the_export_is_still_made(train, flags):
    plugin = """
        from torch.distributed import checkpoint

        def save(*args, storage_writer, save=checkpoint.save, **options):
            save(*args, storage_writer=storage_writer, **options)
            if storage_writer.path.match("run/iter_000000[1-9].partial"):
                raise OSError(28, "No space left on device")

        def before_step(*_):
            checkpoint.save = save
    """
    output = train(f"--save run --save-interval 1 --num-rollout 3 --save-hf out {flags}", plugin=plugin, status=1)
    assert "No space left" in output and "Saved " + str(Path.cwd() / "run/iter_0000001") not in output
    assert checkpoints() == ["00"] == checkpoints("run_critic" if "ppo" in flags else "run")
    assert len(list(Path("run/rollout").iterdir())) == 1
    assert exported_rollouts(Path("out")) >= 2


def test_the_partial_checkpoint_of_a_rank_that_died_is_removed(train):
    plugin = """
        def before_step(*_):
            Path("run/iter_0000000.partial").mkdir()
            raise TrainerLost("it died")
    """
    train("--save run --num-rollout 1 --max-trainer-restarts 0", plugin=plugin, status=1)
    assert checkpoints() == []


def test_a_disk_without_room_for_the_next_checkpoint_is_reported_once(train, monkeypatch):
    train("--save measured --num-rollout 1 --bf16")
    size = sum(read_manifest(Path("measured/iter_0000000")).file_sizes.values())
    for share, warnings in ((0.6, 1), (1, 0)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, share=share: SimpleNamespace(free=share * size))
        output = train(f"--save run{warnings} --num-rollout 2 --bf16")
        assert output.count("will not hold the next checkpoint") == warnings


def hold(events):
    with FolderLock({"--save": "run"}) as lock:
        events.send("held")
        events.recv()
        lock.announce_end()
        events.send("ending")
        time.sleep(1)
        Path("left").touch()


@pytest.fixture
def holder(train):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=hold, args=(theirs,))
    process.start()
    assert ours.recv() == "held"
    yield process, ours
    process.kill()
    process.join()


def test_a_folder_in_use_is_refused_under_any_name_until_its_job_dies(train, holder):
    process, _ = holder
    Path("link").symlink_to("run")
    assert f"in use by another job (process {process.pid} on" in train("--save link --num-rollout 1", status=2)
    with (
        pytest.raises(UsageError, match="--critic-save run is in use"),
        FolderLock({"--save": "a", "--critic-save": "run"}),
    ):
        pass
    assert not Path("a").exists()
    process.kill()
    process.join()
    train("--save link --num-rollout 1")


def test_a_job_that_is_ending_is_waited_for(holder):
    _, events = holder
    events.send("end")
    events.recv()
    with FolderLock({"--save": "run"}):
        assert Path("left").exists()


def test_state_that_would_not_come_back_is_refused_and_the_rollouts_before_it_are_saved(train):
    plugin = """
        from slime.rollout.data_source import RolloutDataSource
        class Source(RolloutDataSource):
            def get_samples(self, count):
                self.metadata["tutor"] = [object()] if self.sample_offset >= 4 else None
                return super().get_samples(count)
    """
    output = train("--save run --num-rollout 4 --data-source-path hooks.Source", plugin=plugin, status=2)
    assert "metadata['tutor'] cannot be saved" in output
    assert checkpoints() == ["01"]
