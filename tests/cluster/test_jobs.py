"""Placement and failure on a real two-node Ray cluster, whose GPUs are only declared."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import ray
from ray._private import ray_constants
from ray.job_submission import JobSubmissionClient

from slimecp.cluster import placement, ranks, start_job, trainer_group
from slimecp.cluster.placement import bundle_sizes, place
from slimecp.cluster.private import PrivateRay
from slimecp.errors import JobError, TrainerLost, UsageError
from tests.cluster.light_trainer import TRAIN_ONLY, LightActor
from tests.engine.setups import job_config, shapes_only


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    env_file = tmp_path_factory.mktemp("head") / "env"
    flags = ["--num-nodes", "2", "--num-gpus", "4", "--env-file", env_file]
    # Ray refuses to declare more GPUs than this variable lists.
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    process = subprocess.Popen([sys.executable, "-m", "slimecp.cluster.head", *flags], env=environment)
    started = []
    try:
        while not env_file.exists():
            assert process.poll() is None
            time.sleep(0.1)
        assert env_file.stat().st_mode & 0o077 == 0
        with pytest.MonkeyPatch.context() as patch:
            for line in env_file.read_text().splitlines():
                name, _, value = line.removeprefix("export ").partition("=")
                patch.setenv(name, value.strip("'"))
            patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # as if imported with those variables
            patch.setattr(trainer_group, "TrainerActor", LightActor)
            ray.init(log_to_driver=False)
            yield psutil.Process(process.pid)
        started = psutil.Process(process.pid).children(recursive=True)
    finally:
        ray.shutdown()
        process.terminate()
        process.wait()
    assert [child for child in started if child.is_running()] == []


@pytest.fixture
def configured(tmp_path):
    return lambda flags, device="cpu": replace(job_config(shapes_only(tmp_path), *flags.split()), device=device)


@pytest.mark.slow
def test_ranks_span_nodes_get_their_share_and_follow_the_driver(head, configured, tmp_path, monkeypatch):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins" / "beside_the_driver.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path / "plugins")
    monkeypatch.chdir(tmp_path)
    layout = "--actor-num-nodes 2 --actor-num-gpus-per-node 2 --context-parallel-size 2"
    with start_job(configured(f"{layout} {TRAIN_ONLY}" + ' --train-env-vars {"EXTRA":3}', "cuda")) as job:
        call = job.trainer.call
        assert job.engines is None
        job.trainer.check_alive()
        assert job.trainer.train(5, [("first",), ("second",)]) == "rank 0 trained on rollout 5"
        assert job.trainer.validate(["held out"]) == {"rank": 0, "steps": ["held out"]}
        assert call("last_steps") == [("first",), ("first",), ("second",), ("second",)]
        assert (call("plugin_value"), call("directory")) == ([7] * 4, [str(tmp_path)] * 4)
        assert (call("variable", "EXTRA"), call("variable", "GLOO_SOCKET_IFNAME")) == (["3"] * 4, ["lo"] * 4)
        nodes, visible = call("node"), call("variable", "CUDA_VISIBLE_DEVICES")
        own = [gpus.split(",")[int(i)] for gpus, i in zip(visible, call("variable", "LOCAL_RANK"), strict=True)]
        assert len(set(zip(nodes, own, strict=True))) == 4
        assert nodes[0] == nodes[1] and nodes[2] == nodes[3]

        idle = psutil.Process(call("pid")[2])
        idle.kill()
        with pytest.raises(TrainerLost, match="trainer rank 2 died"):
            job.trainer.check_alive()


@pytest.mark.slow
def test_one_ranks_failure_is_raised_while_the_other_still_hangs(head, configured):
    with start_job(configured(f"--actor-num-nodes 2 {TRAIN_ONLY}")) as job:
        assert len(set(job.trainer.call("node"))) == 2  # CPU ranks spread over the nodes too
        with pytest.raises(UsageError, match=r"^--some-flag is wrong$"):
            job.trainer.call("fail_on_rank_one", "usage")
        with pytest.raises(JobError, match=r"(?s)^trainer rank 1 failed:.*fail_on_rank_one.*ZeroDivisionError: a bug"):
            job.trainer.call("fail_on_rank_one", "bug")
        assert job.trainer.lost is None  # new ranks would cure neither
        with pytest.raises(TrainerLost, match=r"(?s)^trainer rank 1 failed:.*closed by peer"):
            job.trainer.call("fail_on_rank_one", "peer")


@pytest.mark.slow
def test_a_slow_rank_is_waited_for_and_one_that_hangs_is_replaced(head, configured, monkeypatch):
    monkeypatch.setattr(ranks, "_LOOK_SECONDS", 0.5)
    config = configured(f"{TRAIN_ONLY} --distributed-timeout-minutes 0.05 --max-trainer-restarts 1")
    with start_job(config) as job:
        job.trainer.call("work_slowly", 4)
        first = psutil.Process(job.trainer.call("pid")[0])
        with pytest.raises(TrainerLost, match=r"(?s)^no trainer rank moved.*in hang\n"):
            job.trainer.call("hang")
        first.suspend()
        job.end_lost_trainer()
        assert not first.is_running() or first.status() == psutil.STATUS_ZOMBIE
        job.replace_trainer(config)
        psutil.Process(job.trainer.call("pid")[0]).suspend()
        with pytest.raises(TrainerLost, match=r"^trainer rank 0 gave no sign of life"):
            job.trainer.check_alive()
        with pytest.raises(JobError, match=r"(?s)no sign of life.*--max-trainer-restarts 1 allows no more"):
            job.end_lost_trainer()
        assert job.restart_counts() == {"trainer": 1}


def test_a_colocated_engine_sits_on_the_gpus_of_consecutive_ranks_across_nodes(head, configured):
    flags = "--actor-num-nodes 2 --actor-num-gpus-per-node 4 --colocate --rollout-num-gpus-per-engine 8"
    with place(configured(flags, "cuda"), private=False) as placed:
        (engine,) = (each.nodes for each in placed.engines)
        assert [node.gpus for node in engine] == [("0", "1", "2", "3")] * 2
        ranks = [(slot.bundle.host, slot.bundle.node.gpus[slot.local_rank]) for slot in placed.trainer]
        assert [(node.host, gpu) for node in engine for gpu in node.gpus] == ranks


def test_each_group_of_engines_gets_gpus_of_its_own(head, configured, tmp_path):
    groups = "[{num_gpus: 1}, {num_gpus: 1, worker_type: placeholder}, {num_gpus: 2, num_gpus_per_engine: 2}]"
    (tmp_path / "models.yaml").write_text(f"sglang: [{{name: actor, server_groups: {groups}}}]")
    flags = f"""--actor-num-gpus-per-node 4 --colocate --sglang-config {tmp_path}/models.yaml --save {tmp_path}/run
        --eval-num-gpus 2 --eval-num-gpus-per-engine 2 --eval-interval 1
        --eval-prompt-data a {tmp_path}/prompts.jsonl"""
    with place(configured(flags, "cuda"), private=False) as placed:
        shares = [(each.first_gpu, each.nodes[0].host is placed.trainer[0].bundle.host) for each in placed.engines]
        assert shares == [(0, True), (2, True), (4, False)]
        assert [each.nodes[0].gpus for each in placed.engines[:2]] == [("0",), ("2", "3")]
        assert len(placed.engines[2].nodes[0].gpus) == 2


def test_too_few_gpus_are_an_error_not_a_wait(head, configured, monkeypatch):
    monkeypatch.setattr(placement, "_QUIET_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(placement, "_WAIT_SECONDS", 0.2)
    config = configured("--actor-num-gpus-per-node 8 --rollout-num-gpus 2", "cuda")
    with pytest.raises(JobError, match=r"10 GPUs in groups of \[8, 1, 1\].*nodes have \[4, 4\]"), place(config, False):
        pass
    with pytest.raises(UsageError, match=r"needs 10 GPUs .* has 8"), place(config, private=True):
        pass


def test_the_head_listens_on_loopback_and_cannot_look_for_a_cloud(head):
    processes, listening = [], []
    for process in head.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # an earlier test's actor, on its way out
            listening += [socket for socket in process.net_connections() if socket.status == "LISTEN"]
            if process.name() == "raylet" or "dashboard/dashboard.py" in " ".join(process.cmdline()[:3]):
                processes.append(process)
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in listening} == {"127.0.0.1"}
    (dashboard,) = (process for process in processes if process.name() != "raylet")
    assert os.path.exists(os.path.join(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml"))
    assert {process.environ()["HOME"] for process in processes if process.name() == "raylet"} == {os.environ["HOME"]}


@pytest.mark.slow
def test_a_submitted_job_is_sent_to_this_cluster_and_not_to_another_on_the_machine(head):
    client, other = JobSubmissionClient(os.environ["RAY_API_SERVER_ADDRESS"]), PrivateRay()
    try:
        job = client.submit_job(entrypoint="printenv RAY_ADDRESS")
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.2)
    finally:
        other.stop()
    assert os.environ["RAY_ADDRESS"] in client.get_job_logs(job).splitlines()  # before or after Ray's own line


def test_an_engine_of_its_own_gpus_is_split_at_node_width(configured):
    flags = "--actor-num-nodes 2 --actor-num-gpus-per-node 4 --rollout-num-gpus 32 --rollout-num-gpus-per-engine 16"
    assert bundle_sizes(configured(flags)) == ([4, 4], [8] * 4)


def test_colocated_engines_that_would_straddle_nodes_unevenly_are_refused(configured):
    flags = "--actor-num-nodes 2 --actor-num-gpus-per-node 6 --colocate --rollout-num-gpus-per-engine 4"
    with pytest.raises(UsageError, match="split unevenly"):
        bundle_sizes(configured(flags + " --rollout-batch-size 12"))
