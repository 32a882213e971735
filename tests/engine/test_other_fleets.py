"""Frozen models and the engines that evaluate, as scripted servers behind real routers."""

import asyncio
import json
import os
import signal
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import yaml

from harness.jobs import write_rows
from slimecp.cluster.job import Job, with_engines
from slimecp.cluster.placement import PlacedEngine
from slimecp.config.engine_groups import engine_groups
from slimecp.engine import host
from slimecp.engine.host import EngineHost
from slimecp.engine.server import EngineNode
from slimecp.engine.server_main import API_KEY_VARIABLE
from slimecp.generation import http
from slimecp.generation.rollouts import Rollouts
from slimecp.plugins.library.sampling import get_model_url
from slimecp.system.network import LOOPBACK
from slimecp.system.process import ServerProcess
from tests.engine.setups import job_config, shapes_only
from tests.engine.test_faults import UPDATE, repeat


@contextmanager
def job_with_a_judge(folder, monkeypatch, flags):
    """As on several nodes. The policy's one engine and those that evaluate share its folder."""
    monkeypatch.setattr(host, "ServerProcess", lambda _, *rest: ServerProcess("tests.engine.scripted_server", *rest))
    (judge := folder / "judge").mkdir()
    for each in (folder, judge):
        (shapes_only(each) / "faults.json").write_text("[]")
    (judge / "model.safetensors").touch()
    one = {"server_groups": [{"num_gpus": 1}]}
    models = [{"name": "actor", **one}, {"name": "judge", "model_path": str(judge), **one}]
    (folder / "models.yaml").write_text(yaml.safe_dump({"sglang": models}))
    flags += f" --sglang-config {folder}/models.yaml --save {folder}/run --rollout-function-path harness.plugins.replay"
    flags += f" --update-weight-transport disk --update-weight-disk-dir {folder}/sync"
    config = job_config(folder, *flags.split())
    node = EngineNode(EngineHost(), LOOPBACK, gpus=(), threads=1)
    engines = [PlacedEngine(group, [node], gpu) for gpu, group in enumerate(engine_groups(config))]
    trainer = SimpleNamespace(rollouts_trained=0, check_alive=lambda: None, save_hf=lambda *_, **__: None)
    trainer.restarts = SimpleNamespace(total=0)
    with ExitStack() as stack:
        job = with_engines(Job(config, None, trainer), SimpleNamespace(engines=engines, on_one_node=False), stack)
        job.engines.start()
        yield job
    assert not any(psutil.pid_exists(pid) for each in (folder, judge) for pid in pids(each))


def pids(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def requests(folder):
    """Since the last call, as (address, route, body)."""
    log = folder / "requests.log"
    lines = log.read_text().splitlines()
    log.write_text("")
    return [json.loads(line) for line in lines]


def memory_moves(folder):
    return [(route.split("_")[0], *body["tags"]) for _, route, body in requests(folder) if "memory" in route]


def test_a_colocated_judge_makes_room_keeps_its_weights_and_is_healed(tmp_path, monkeypatch):
    judge, released = tmp_path / "judge", ("/release", "cuda_graph", "kv_cache", "weights")
    with job_with_a_judge(tmp_path, monkeypatch, "--colocate --actor-num-gpus-per-node 2") as job:
        job.engines.release_memory()
        assert memory_moves(judge) == [released]
        job.sync_weights()
        assert UPDATE not in (judge / "requests.log").read_text()
        assert memory_moves(judge) == [("/resume", "weights"), ("/resume", "cuda_graph", "kv_cache")]
        assert job.engines.is_serving

        os.kill(pids(judge)[-2], signal.SIGKILL)  # during generation
        repeat(job.engines.check_alive, until=lambda: job.restart_counts()["engine"] == 1)
        job.engines.release_memory()
        os.kill(pids(judge)[-2], signal.SIGKILL)  # and during training
        job.sync_weights()
        assert (job.restart_counts()["engine"], job.engines.is_serving, len(pids(tmp_path))) == (2, True, 2)

        rollouts = Rollouts(job.config)
        try:
            rollouts.connect(job.engines, None, job.model_routers)
            requests(judge)
            asyncio.run(http.post(get_model_url(rollouts._args, "judge"), {"text": "Is it right?"}))
            ((address, _, body),) = (each for each in requests(judge) if each[1] == "/generate")
            key = json.loads((judge / "environment.json").read_text())[API_KEY_VARIABLE]
            assert key and body == {"text": "Is it right?"}
            assert asyncio.run(http.post(f"{address}/flush_cache", {}))["authorization"] == f"Bearer {key}"
        finally:
            rollouts.close()


def test_an_engine_that_evaluates_comes_back_with_the_same_weights(tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "test.jsonl", [{"input": "a"}])
    flags = f"--eval-num-gpus 1 --eval-interval 1 --eval-prompt-data test {rows}"
    with job_with_a_judge(tmp_path, monkeypatch, flags) as job:
        job.evaluators.start()
        job.evaluators.load(tmp_path / "export", 7)
        job.trainer.rollouts_trained = 20
        requests(tmp_path)
        os.kill(pids(tmp_path)[-2], signal.SIGKILL)
        os.kill(pids(tmp_path / "judge")[-2], signal.SIGKILL)  # which may be scoring while only the trainer works
        repeat(job.evaluators.check_alive, until=lambda: job.restart_counts()["engine"] == 2)
        (load,) = (body for _, route, body in requests(tmp_path) if route == UPDATE)
        assert (load["model_path"], load["weight_version"]) == (str(tmp_path / "export"), "7")
        assert job.evaluators.is_serving
