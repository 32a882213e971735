"""Engines that exit, hang or refuse end in recovery or in an error that names them, with no process left."""

import base64
import json
import os
import pickle
import signal
import socket
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest
import torch

from harness.ranks import run_ranks
from slimecp.engine import EngineFleet, host
from slimecp.engine.client import Endpoint, EngineDown
from slimecp.engine.router.handle import Router
from slimecp.engine.server import ExternalEngine
from slimecp.engine.server_main import API_KEY_VARIABLE, KEY_VARIABLE
from slimecp.engine.sync import proof
from slimecp.engine.sync.buckets import IpcHandle
from slimecp.engine.sync.sender import WeightSender
from slimecp.engine.sync.transport import DiskTransport, Receiver, StreamTransport
from slimecp.errors import JobError, TrainerLost, UsageError
from slimecp.generation.stock_router import dropped_fields
from slimecp.system.network import LOOPBACK, PortReservation
from slimecp.system.process import ServerProcess
from tests.engine.setups import job_config, local_engine, shapes_only, weight_source

UPDATE = "/update_weights_from_disk"


class Scripted:
    """One scripted engine in a fleet. It is also the fleet's router, and logs what it is told among the requests."""

    ip, port = LOOPBACK, 0

    def __init__(self, folder, faults, flags):
        self.folder = shapes_only(folder)
        (folder / "faults.json").write_text(json.dumps(faults))
        self.config = job_config(folder, "--engine-timeout-secs", 20, *flags)
        self.engine = local_engine(self.config, folder)
        self.source = weight_source(DiskTransport(folder, lambda path: None))
        self.fleet = EngineFleet(self.config, [self.engine], self, self.source)

    def add(self, client):
        self._note(client.url, "router add")

    def remove(self, url):
        self._note(url, "router remove")

    def keep_alive(self):
        pass

    def stop(self):
        pass

    def _note(self, url, event):
        with (self.folder / "requests.log").open("a") as log:
            log.write(json.dumps([url, event, {}]) + "\n")

    def shorten_deadline(self):
        self.engine.client = self.engine.client.within(1)

    def received(self):
        """The (route, body) pairs of the engine's present process."""
        entries = map(json.loads, (self.folder / "requests.log").read_text().splitlines())
        return [(route, body) for url, route, body in entries if url == self.engine.client.url]

    def routes(self):
        return [route for route, _ in self.received()]

    def pids(self):
        return [int(pid) for pid in (self.folder / "pids").read_text().split()]

    def launches(self):
        return len(self.pids()) // 2

    def kill(self):
        os.kill(self.pids()[-2], signal.SIGKILL)
        with pytest.raises(EngineDown):
            repeat(self.engine.check_process, until=lambda: False)


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ServerProcess", lambda _, *rest: ServerProcess("tests.engine.scripted_server", *rest))
    made = []

    def make(*faults, flags=()):
        made.append(Scripted(tmp_path, faults, flags))
        return made[0]

    yield make
    made[0].fleet.stop()
    assert [pid for pid in made[0].pids() if psutil.pid_exists(pid)] == []


def repeat(call, until):
    deadline = time.monotonic() + 30
    while not until():
        assert time.monotonic() < deadline
        call()
        time.sleep(0.02)


def assert_restarted_with_weights(job, version):
    assert job.launches() == 2
    assert [body["weight_version"] for route, body in job.received() if route == UPDATE][-1] == version
    assert job.routes().index("router add") > job.routes().index("/continue_generation") > job.routes().index(UPDATE)


@pytest.mark.parametrize("moment", ["start", "/generate"])
def test_an_exit_at_start_names_the_engine_and_shows_its_log(scripted, moment):
    job = scripted({moment: "exit"})
    with pytest.raises(JobError, match=r"(?s)while starting, engine 0 .*engine-0\.log.*scripted crash"):
        job.fleet.start()


@pytest.mark.parametrize("faults", [{"start": "hang"}, {"/ready": 503}, {"/ready": "hang"}])
def test_an_engine_that_never_gets_ready_meets_the_deadline(scripted, faults):
    job = scripted(faults, flags=["--engine-timeout-secs", 2])
    with pytest.raises(JobError, match=r"engine 0 .* was not ready within --engine-timeout-secs 2"):
        job.fleet.start()


@pytest.mark.parametrize(("trained", "version"), [(False, "1"), (True, "2")])
def test_a_killed_engine_gets_the_weights_before_it_serves_again(scripted, trained, version):
    job = scripted()
    job.fleet.start()
    job.fleet.sync_weights()
    if trained:
        job.source.trainer.rollouts_trained += 1
    job.kill()
    job.fleet.check_alive()
    assert_restarted_with_weights(job, version)


@pytest.mark.parametrize(
    "faults", [{"/server_info": "hang"}, {"/health_generate": 503}], ids=["scheduler", "detokenizer"]
)
def test_a_stuck_engine_is_restarted(scripted, faults):
    job = scripted(faults)
    job.fleet.start()
    job.fleet.sync_weights()
    job.shorten_deadline()
    repeat(job.fleet.check_alive, until=lambda: job.launches() == 2)
    assert_restarted_with_weights(job, "1")


@pytest.mark.parametrize(
    "faults", [{UPDATE: "exit"}, {UPDATE: "hang"}, {"/pause_generation": 503}, {"/flush_cache": 400}], ids=str
)
def test_a_sync_survives_a_failing_engine(scripted, faults):
    job = scripted(faults)
    job.fleet.start()
    job.shorten_deadline()
    job.fleet.sync_weights()
    assert_restarted_with_weights(job, "1")


def test_an_engine_that_keeps_dying_ends_the_job_with_its_log(scripted):
    job = scripted(*[{UPDATE: "exit"}] * 10)
    job.fleet.start()
    with pytest.raises(JobError, match=r"(?s)engine 0 .*after 3 restarts.*scripted crash"):
        job.fleet.sync_weights()
    assert job.launches() == 4


def test_refused_weights_end_the_job_without_a_restart(scripted):
    job = scripted({UPDATE: 400})
    job.fleet.start()
    with pytest.raises(JobError, match=f"engine 0 .* answered {UPDATE} with status 400"):
        job.fleet.sync_weights()
    assert job.launches() == 1


def test_memory_returns_in_two_stages_around_the_update(scripted):
    job = scripted()
    job.fleet.start()
    job.fleet.release_memory()
    job.fleet.release_memory()
    job.fleet.sync_weights()
    steps = [(route, body.get("tags")) for route, body in job.received() if "memory" in route or route == UPDATE]
    assert steps == [
        ("/release_memory_occupation", ["cuda_graph", "kv_cache", "weights"]),
        ("/resume_memory_occupation", ["weights"]),
        (UPDATE, None),
        ("/resume_memory_occupation", ["cuda_graph", "kv_cache"]),
    ]
    assert job.routes().index("/pause_generation") < job.routes().index("/release_memory_occupation")


def test_the_first_sync_and_the_first_after_a_release_are_proven(scripted):
    job = scripted()
    job.fleet.start()
    proofs = []
    for released in (False, False, True, True):
        if released:
            job.fleet.release_memory()
        job.fleet.sync_weights()
        proofs.append(sum(body.get("action") == "reset_tensors" for _, body in job.received()))
    assert proofs == [1, 1, 2, 2]


def test_a_tensor_that_a_release_loses_and_no_sync_restores_is_named(scripted, monkeypatch):
    job = scripted()
    job.fleet.start()
    checksums = dict.fromkeys(["model.norm.weight", "model.attn.k_scale", "visual.pos_embed.weight", "axis_map"], "1")
    monkeypatch.setattr(proof, "_checksums", lambda engine: [dict(checksums)])
    job.fleet.sync_weights()
    job.fleet.release_memory()
    checksums |= {name: "2" for name in checksums if name != "axis_map"}
    with pytest.raises(JobError, match=r"engine 0 .* lost these tensors .*: model\.attn\.k_scale$"):
        job.fleet.sync_weights()


def test_the_first_colocated_sync_runs_without_the_caches_too(scripted, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    job = scripted(flags=["--colocate"])
    job.fleet.start()
    job.fleet.sync_weights()
    steps = [(route, body.get("tags")) for route, body in job.received() if "memory" in route or route == UPDATE]
    caches = ["cuda_graph", "kv_cache"]
    assert steps == [("/release_memory_occupation", caches), (UPDATE, None), ("/resume_memory_occupation", caches)]
    variables = json.loads((job.folder / "environment.json").read_text())
    assert variables["PATH"] == f"{os.path.dirname(sys.executable)}:{os.defpath}"
    assert variables["SGLANG_CUDA_COREDUMP_BEFORE_CRASH"] == "0"
    assert variables["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] == "0"
    assert variables["SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE"] == "0"


@pytest.mark.parametrize(("mode", "flush"), [("retract", ["/flush_cache"]), ("in_place", [])])
def test_a_sync_that_keeps_requests_aborts_none(scripted, mode, flush):
    job = scripted()
    job.fleet.start()
    job.fleet.sync_weights()
    before = len(job.routes())
    job.fleet.sync_weights(mode)
    assert job.routes()[before:] == ["/pause_generation", *flush, UPDATE, *flush, "/continue_generation"]
    assert job.received()[before][1] == {"mode": mode}


def test_a_sync_that_the_trainer_broke_off_serves_nothing_and_can_be_repeated(scripted):
    job = scripted()
    job.fleet.start()
    stream = Mock(side_effect=[JobError("trainer rank 1 died"), []])
    fleet = EngineFleet(job.config, [job.engine], job, weight_source(StreamTransport(stream, job.config.architecture)))
    with pytest.raises(JobError, match="rank 1"):
        fleet.sync_weights()
    fleet.sync_weights()
    steps = [route[1:].partition("_")[0] for route in job.routes() if "_update" in route or "continue" in route]
    assert steps == ["begin", "end", "begin", "end", "continue"]


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_new_trainer_finds_the_engines_running_and_rid_of_their_requests(scripted, mode):
    job = scripted()
    job.fleet.start()
    stream = Mock(side_effect=[TrainerLost("trainer rank 1 died"), []])
    fleet = EngineFleet(job.config, [job.engine], job, weight_source(StreamTransport(stream, job.config.architecture)))
    with pytest.raises(TrainerLost):
        fleet.sync_weights(mode)
    fleet.forget_trainer()
    assert "/abort_request" in job.routes()
    fleet.sync_weights(mode)
    assert (job.launches(), job.routes()[-3:]) == (1, ["/abort_request", "/flush_cache", "/continue_generation"])


def test_an_engine_that_waits_for_weights_from_a_lost_trainer_is_not_started_twice(scripted):
    job = scripted({}, {"start": "exit"})  # its first restart fails too
    job.fleet.start()
    job.kill()
    stream = Mock(side_effect=[TrainerLost("trainer rank 1 died"), []])
    fleet = EngineFleet(job.config, [job.engine], job, weight_source(StreamTransport(stream, job.config.architecture)))
    with pytest.raises(TrainerLost):
        fleet.sync_weights()
    fleet.forget_trainer()
    fleet.sync_weights()
    assert (job.launches(), job.routes()[-1]) == (3, "router add")


def test_an_engine_that_dies_during_training_restarts_only_at_the_next_sync(scripted):
    job = scripted()
    job.fleet.start()
    job.fleet.release_memory()
    job.kill()
    job.fleet.check_alive()
    assert job.launches() == 1  # the trainer has its GPU
    job.fleet.sync_weights()
    assert_restarted_with_weights(job, "1")
    assert "/resume_memory_occupation" not in job.routes()  # SGLang exits on resuming what it never released


def test_an_engine_that_dies_while_releasing_memory_stays_down_until_the_next_sync(scripted):
    job = scripted({"/release_memory_occupation": "hang"})
    job.fleet.start()
    job.shorten_deadline()
    job.fleet.release_memory()
    assert [pid for pid in job.pids() if psutil.pid_exists(pid)] == []
    job.fleet.sync_weights()
    assert_restarted_with_weights(job, "1")


@pytest.mark.parametrize(
    ("colocate", "route"), [(False, "/init_weights_update_group"), (True, "/update_weights_from_tensor")]
)
def test_trainer_ranks_stay_in_step_when_an_engine_dies_mid_sync(scripted, colocate, route):
    job = scripted({route: "exit"})
    job.fleet.start()
    config = job_config(job.folder, "--update-weight-buffer-size", 1, *["--colocate"] * colocate)

    def send():
        gathered = []

        def named_weights():
            for name in "abcd":
                torch.distributed.barrier()
                gathered.append(name)
                yield name, torch.ones(2)

        sender = WeightSender(config, torch.distributed.get_rank(), LOOPBACK)
        try:
            sender.send(named_weights(), [Receiver(job.engine.client, 1, 0)], 1)
        except EngineDown as error:
            return len(gathered), "engine 0" in str(error)
        return len(gathered), None

    assert run_ranks(2, send, timeout=60) == [(4, True), (4, None)]


@pytest.mark.parametrize("status", [200, 503])
def test_on_shared_gpus_each_engine_rank_gets_the_buckets_of_its_own_trainer_rank(scripted, monkeypatch, status):
    """Follows the GPU path with CPU tensors. A handle here opens as the first byte of its buffer."""
    job = scripted({"/update_weights_from_tensor": status})
    job.fleet.start()
    config = replace(job_config(job.folder, "--colocate", "--update-weight-buffer-size", 1), device="cuda")
    released = []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "ipc_collect", lambda: None)
    monkeypatch.setattr(IpcHandle, "of", lambda buffer: IpcHandle(int, (buffer.item(),)))
    monkeypatch.setattr(IpcHandle, "release", lambda handle: released.extend(handle.arguments))

    def send():
        rank = torch.distributed.get_rank()
        sender = WeightSender(config, rank, LOOPBACK)
        sender._device = torch.device("cpu")
        weights = [(name, torch.tensor([10 * index + rank], dtype=torch.uint8)) for index, name in enumerate("abc")]
        try:
            return sender.send(weights, [Receiver(job.engine.client, gpu_count=2, first_rank=1)], version=1), released
        except EngineDown as error:
            return "engine 0" in str(error), released

    results = run_ranks(4, send, timeout=60)
    posts = [body["serialized_named_tensors"] for route, body in job.received() if "from_tensor" in route]
    opened = [[pickle.loads(base64.b64decode(text))["flattened_tensor"] for text in post] for post in posts]
    if status == 200:
        assert results == [(["a", "b", "c"], []), ([], []), ([], []), ([], [])]
        assert opened == [[1, 2], [11, 12], [21, 22]]
    else:
        assert results == [(True, []), ([], [11, 1]), ([], [12, 2]), ([], [])]
        assert opened == [[1, 2]]


def test_the_next_bucket_is_gathered_while_one_is_delivered(scripted):
    job = scripted({"/update_weights_from_tensor": "hang"})
    job.fleet.start()
    config = job_config(job.folder, "--colocate", "--update-weight-buffer-size", 1)

    def named_weights():
        yield from ((name, torch.ones(2)) for name in "ab")
        repeat(lambda: None, until=lambda: "/update_weights_from_tensor" in job.routes())
        job.kill()  # only now does the first bucket's request end

    with pytest.raises(EngineDown, match="could not be reached"):
        WeightSender(config, 0, LOOPBACK).send(named_weights(), [Receiver(job.engine.client, 1, 0)], 1)


def test_keys_reach_an_engine_by_its_environment_alone(scripted, monkeypatch):
    monkeypatch.setenv("SLIMECP_SGLANG_ADMIN_API_KEY", "for-control")
    job = scripted(flags=["--sglang-api-key", "for-requests"])
    job.fleet.start()
    variables = json.loads((job.folder / "environment.json").read_text())
    assert (variables[API_KEY_VARIABLE], variables[KEY_VARIABLE]) == ("for-requests", "for-control")
    assert not {"for-requests", "for-control"} & set(psutil.Process(job.pids()[0]).cmdline())


def test_a_lost_external_engine_is_named(scripted):
    job = scripted()
    job.fleet.start()
    external = ExternalEngine(5, job.config, job.engine.client.url)
    fleet = EngineFleet(job.config, [external], job, None)
    fleet.start()
    job.kill()
    with pytest.raises(JobError, match=r"engine 5 .* could not be reached"):
        fleet.abort_all()
    with pytest.raises(UsageError, match="--rollout-external-engine-addrs: engine 5"):
        external.start()


@pytest.mark.parametrize("flags", [(), ("--router-policy", "random")], ids=["own router", "sglang-router"])
def test_proxy_variables_are_ignored_and_a_restarted_router_has_its_engines(scripted, monkeypatch, flags):
    with socket.create_server((LOOPBACK, 0)) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://{LOOPBACK}:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        sampling = {"top_k": 5, "min_p": 0.5, "sampling_seed": 1, "logit_bias": {"5": -1.0}, "stop_regex": "x"}
        request = {"text": "routed", "rid": "r", "cache_salt": "s", "priority": 1, "sampling_params": sampling}
        job = scripted(flags=flags)
        router = Router(job.config, job.folder)
        try:
            fleet = EngineFleet(job.config, [job.engine], router, None)
            fleet.start()
            next(each for each in psutil.Process().children() if "router_main" in str(each.cmdline())).terminate()
            repeat(fleet.check_alive, until=lambda: fleet.restart_counts() == {"engine": 0, "router": 1})
            Endpoint("router", f"http://{router.ip}:{router.port}", 60).call("POST", "/generate", request)
        finally:
            router.stop()
        arrived = [body for route, body in job.received() if route == "/generate"][-1]
        assert arrived["text"] == "routed"
        lost = (request.keys() - arrived.keys()) | (
            request["sampling_params"].keys() - arrived["sampling_params"].keys()
        )
        assert lost == (set(dropped_fields(request)) if flags else set())
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.parametrize("flags", [(), ("--router-policy", "random")], ids=["own router", "sglang-router"])
def test_on_several_nodes_every_route_has_a_key_which_the_job_supplies(scripted, flags):
    job = scripted(flags=(*flags, "--router-host", "127.0.0.2"))
    engine, router = local_engine(job.config, job.folder, key="job-key"), Router(job.config, job.folder)
    fleet = EngineFleet(job.config, [engine], router, None)
    try:
        assert not fleet.is_serving
        fleet.start()
        assert json.loads((job.folder / "environment.json").read_text())[API_KEY_VARIABLE] == "job-key"
        stranger = Endpoint("router", router.endpoint.url, 60)
        assert stranger.request("POST", "/workers", {"url": "http://127.0.0.1:1"}).status_code == 401
        assert stranger.call("POST", "/generate", {"text": "a"})["authorization"] == "Bearer job-key"
        assert "job-key" not in stranger.request("GET", "/workers").text
        urls = [engine.client.url + route for route in ("/generate", "/abort_request", "0/generate")]
        assert [fleet.key_for(url) for url in urls] == ["job-key", "job-key", None]
        assert fleet.is_serving
    finally:
        fleet.stop()
    logs = "".join(path.read_text() for path in job.folder.glob("*.log"))
    assert "job-key" not in logs and router.endpoint.admin_key not in logs


def test_a_taken_router_port_is_refused(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as taken:
        config = job_config(shapes_only(tmp_path), "--sglang-router-port", taken.getsockname()[1])
        with pytest.raises(UsageError, match=r"--sglang-router-port.*in use"):
            Router(config, tmp_path)


def test_reserved_ports_admit_their_server_but_no_other_reservation():
    reservation = PortReservation(LOOPBACK, count=3)
    for port in range(reservation.port, reservation.port + 3):
        with pytest.raises(OSError, match="in use"):
            PortReservation(LOOPBACK, port=port)
        socket.create_server((LOOPBACK, port)).close()
    reservation.release()
