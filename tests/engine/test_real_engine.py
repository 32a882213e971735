"""One real SGLang server behind the real router, compared with transformers."""

import base64
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from harness.models import load_reference, tiny_checkpoint
from harness.ranks import run_ranks
from slimecp.config import Config, parse_config
from slimecp.engine import EngineFleet
from slimecp.engine.client import Endpoint
from slimecp.engine.router.handle import Router
from slimecp.engine.server import ExternalEngine, ManagedEngine
from slimecp.engine.sync.sender import WeightSender
from slimecp.engine.sync.transport import DiskTransport, StreamTransport
from slimecp.errors import JobError, UsageError
from slimecp.system.network import LOOPBACK
from slimecp.system.threads import for_each, in_background
from tests.engine.setups import job_config, job_flags, local_engine, weight_source

KEY = "key-of-this-job"
API_KEY = "key-for-requests"
ONE_TENSOR_EACH = 1


def another_loader(data):
    raise AssertionError("the engine must be given the name of torch's own")


@dataclass
class Served:
    config: Config
    engine: ManagedEngine
    router: Router
    logs: Path

    def generate(self, prompt, tokens=6, temperature=1.0, **more):
        router = Endpoint("router", f"http://{self.router.ip}:{self.router.port}", 120)
        sampling = {"max_new_tokens": tokens, "temperature": temperature, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **more}
        return router.call("POST", "/generate", body)["meta_info"]

    def running_requests(self):
        engine = Endpoint("engine", self.engine.client.url, 120, API_KEY)
        return engine.call("GET", "/v1/loads")["loads"][0]["num_running_reqs"]

    def checksums(self):
        return self.engine.client.post("/weights_checker", action="checksum")["ranks"][0]["checksums"]

    def fleet(self, transport):
        return EngineFleet(self.config, [self.engine], self.router, transport and weight_source(transport))

    def streaming(self, current_weights, **cluster):
        """A transport from two trainer ranks, whose every tensor takes a collective as the trainer's do."""
        config = replace(self.config, cluster=replace(self.config.cluster, **cluster))

        def named_weights():
            for item in current_weights().items():
                torch.distributed.barrier()
                yield item

        def send(receivers, version):
            torch.storage._load_from_bytes = another_loader  # importing Megatron replaces it too
            sender = WeightSender(config, torch.distributed.get_rank(), LOOPBACK)
            return sender.send(named_weights(), receivers, version)

        return StreamTransport(
            lambda receivers, version: run_ranks(2, send, receivers, version)[0], self.config.architecture
        )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_5_moe")
    config = job_config(model, "--sglang-api-key", API_KEY, "--sglang-admin-api-key", KEY)
    config = replace(config, routing=replace(config.routing, use_rollout_routing_replay=True))
    logs = tmp_path_factory.mktemp("logs")
    served = Served(config, local_engine(config, logs), Router(config, logs), logs)
    fleet = served.fleet(None)
    try:
        fleet.start()
        yield served
    finally:
        fleet.stop()


@pytest.fixture(autouse=True)
def checkpoint_weights(served):
    """Undoes whatever the previous test did to the engine."""
    served.engine.resume()
    served.engine.client.post("/update_weights_from_disk", model_path=str(served.config.model_dir))


def trainer_weights(folder, seed=None):
    """The text model under the trainer's names, with every value changed if there is a seed."""
    stored = load_file(folder / "model.safetensors")
    weights = {name.replace(".language_model", ""): w for name, w in stored.items() if ".visual." not in name}
    if seed is None:
        return weights
    noise = torch.Generator().manual_seed(seed)
    return {name: w + 0.05 * torch.randn(w.shape, generator=noise) for name, w in weights.items()}


def write_weights(source, folder, weights):
    shutil.copytree(source, folder)
    stored = load_file(source / "model.safetensors")
    changed = {name: weights.get(name.replace(".language_model", ""), w) for name, w in stored.items()}
    save_file(changed, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def log_prob_gap(model, prompt, reply, temperature=1.0):
    log_probs, tokens, _ = zip(*reply["output_token_logprobs"], strict=True)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    expected = (logits / temperature).log_softmax(-1)[range(len(tokens)), list(tokens)]
    return (expected - torch.tensor(log_probs)).abs().max().item()


def routing_gap(model, tokens, experts, rows):
    """By how much, at worst, these experts score below those that the model chooses. Ties may go either way."""
    with torch.no_grad():
        scores = torch.stack(model(torch.tensor([tokens]), output_router_logits=True).router_logits, dim=1)[rows]
    least_chosen = scores.topk(experts.shape[-1]).values[..., -1:]
    return (least_chosen - scores.gather(-1, experts)).max().item()


def prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(250, (length,), generator=generator).tolist() for length in lengths]


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_log_probs_of_a_ragged_batch_match_transformers(served, temperature):
    model = load_reference(served.config.model_dir)
    batch = prompts(1, 2, 3, 4, 63, 64, 65, 200)
    replies = for_each(batch, lambda prompt: served.generate(prompt, temperature=temperature))
    assert max(log_prob_gap(model, *pair, temperature) for pair in zip(batch, replies, strict=True)) < 1e-4


def test_a_second_turn_continues_from_the_cached_state(served):
    (prompt,) = prompts(70)
    prompt = [*prompt, *(token for _, token, _ in served.generate(prompt)["output_token_logprobs"]), 1, 2, 3]
    reply = served.generate(prompt)
    assert reply["cached_tokens"] >= 70
    assert log_prob_gap(load_reference(served.config.model_dir), prompt, reply) < 1e-4


def test_sampled_tokens_follow_the_models_distribution(served):
    (prompt,) = prompts(5)
    replies = for_each(range(200), lambda _: served.generate(prompt, tokens=1, temperature=0.3))
    drawn = torch.tensor([reply["output_token_logprobs"][0][1] for reply in replies])
    with torch.no_grad():
        expected = (load_reference(served.config.model_dir)(torch.tensor([prompt])).logits[0, -1] / 0.3).softmax(-1)
    seen = torch.bincount(drawn, minlength=len(expected)) / len(drawn)
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a right sampler fails this about once in a million runs.
    assert (seen.cumsum(0) - expected.cumsum(0)).abs().max() < 0.19


@pytest.mark.parametrize(
    "cluster",
    [{}, {"update_weight_buffer_size": ONE_TENSOR_EACH}, {"colocate": True, "update_weight_buffer_size": 20000}],
    ids=["broadcast", "one-tensor-buckets", "colocated"],
)
def test_each_sync_replaces_every_weight_and_the_cache(served, tmp_path, cluster):
    source, (prompt,) = served.config.model_dir, prompts(70)
    fleet = served.fleet(served.streaming(lambda: trainer_weights(source, seed=fleet.weight_version), **cluster))
    for version in (1, 2):
        served.generate(prompt)
        if cluster.get("colocate"):
            fleet.release_memory()
        fleet.sync_weights()

        expected = write_weights(source, tmp_path / str(version), trainer_weights(source, seed=version))
        reply = served.generate(prompt)
        assert (reply["weight_version"], reply["cached_tokens"]) == (str(version), 0)
        assert log_prob_gap(load_reference(expected), prompt, reply) < 1e-4
        synced = served.checksums()
        served.engine.client.post("/update_weights_from_disk", model_path=str(expected))
        assert synced == served.checksums()


def test_fused_experts_load_as_separate_ones_do(served, tmp_path):
    source = served.config.model_dir
    expected = write_weights(source, tmp_path / "model", trainer_weights(source, seed=4))
    fused = AutoModelForCausalLM.from_pretrained(expected).state_dict()
    assert fused["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    served.fleet(served.streaming(lambda: fused)).sync_weights()
    synced = served.checksums()
    served.engine.client.post("/update_weights_from_disk", model_path=str(expected))
    assert synced == served.checksums()


def test_the_checkpoints_own_weights_are_proven_with_one_send(served):
    sends = []
    transport = served.streaming(lambda: trainer_weights(served.config.model_dir))
    send = transport.send
    transport.send = lambda *args: sends.append(args) or send(*args)
    before = served.checksums()
    served.fleet(transport).sync_weights()
    assert len(sends) == 1
    assert served.checksums() == before


@pytest.mark.parametrize("colocate", [False, True])
def test_a_bucket_may_mix_dtypes(served, tmp_path, colocate):
    source = served.config.model_dir
    mixed = {name: w if "A_log" in name else w.bfloat16() for name, w in trainer_weights(source, seed=3).items()}
    served.fleet(served.streaming(lambda: mixed, colocate=colocate)).sync_weights()
    synced = served.checksums()
    expected = write_weights(source, tmp_path / "model", {name: w.float() for name, w in mixed.items()})
    served.engine.client.post("/update_weights_from_disk", model_path=str(expected))
    assert synced == served.checksums()


@pytest.mark.parametrize("seed", [None, 1], ids=["fresh", "resumed"])
def test_missing_tensors_are_named_even_inside_a_fused_one(served, seed):
    weights = trainer_weights(served.config.model_dir, seed)
    for name in ("0.linear_attn.A_log", "3.self_attn.k_proj.weight", "1.mlp.experts.5.down_proj.weight"):
        del weights[f"model.layers.{name}"]
    with pytest.raises(JobError, match="engine 0") as caught:
        served.fleet(served.streaming(lambda: weights)).sync_weights()
    assert str(caught.value).partition("unset: ")[2].split(", ") == [
        "model.layers.0.linear_attn.A_log",
        "model.layers.1.mlp.experts.w2_weight",
        "model.layers.3.qkv_proj.weight",
    ]


def test_an_unknown_tensor_is_named(served):
    weights = trainer_weights(served.config.model_dir) | {"model.layers.0.typo.weight": torch.ones(3)}
    with pytest.raises(JobError, match=r"does not have: model\.layers\.0\.typo\.weight$"):
        served.fleet(served.streaming(lambda: weights)).sync_weights()


def test_disk_sync_serves_the_newest_export_and_keeps_no_other(served, tmp_path):
    source, (prompt,) = served.config.model_dir, prompts(20)
    transport = DiskTransport(
        tmp_path, lambda path: write_weights(source, path, trainer_weights(source, seed=fleet.weight_version))
    )
    fleet = served.fleet(transport)
    fleet.sync_weights()
    fleet.sync_weights()
    assert [path.name for path in tmp_path.iterdir()] == ["weight_v000002"]
    reply = served.generate(prompt)
    assert reply["weight_version"] == "2"
    assert log_prob_gap(load_reference(tmp_path / "weight_v000002"), prompt, reply) < 1e-4


def test_abort_returns_partial_samples_and_leaves_the_engine_idle(served):
    fleet = served.fleet(served.streaming(lambda: trainer_weights(served.config.model_dir)))
    fleet.sync_weights()
    running = [in_background(lambda p=prompt: served.generate(p, tokens=4000)) for prompt in prompts(5, 6, 7)]
    while served.running_requests() < 3:
        time.sleep(0.05)
    fleet.abort_all()
    assert served.engine.client.request("POST", "/flush_cache").is_success  # refused while any request runs
    for reply in (request.result(30) for request in running):
        assert reply["finish_reason"]["type"] == "abort"
        assert 0 < len(reply["output_token_logprobs"]) < 4000


def test_a_retracting_sync_loses_no_token_and_keeps_the_weights_and_experts_of_each(served, tmp_path):
    source, batch, length = served.config.model_dir, prompts(5, 70, 130), 150
    weights = {"1": trainer_weights(source, seed=1), "2": trainer_weights(source, seed=2)}
    folders = {version: write_weights(source, tmp_path / version, each) for version, each in weights.items()}
    fleet = served.fleet(served.streaming(lambda: weights[str(fleet.weight_version)]))
    fleet.sync_weights()
    first_row = 2
    asked = {"tokens": length, "return_routed_experts": True, "routed_experts_start_len": first_row}
    running = [in_background(lambda p=prompt: served.generate(p, **asked)) for prompt in batch]
    while served.running_requests() < 3:
        time.sleep(0.01)
    fleet.sync_weights("retract")
    models = {version: load_reference(folder) for version, folder in folders.items()}
    for prompt, request in zip(batch, running, strict=True):
        reply = request.result(120)
        scored, spans = reply["output_token_logprobs"], reply["weight_versions"]
        assert (len(scored), [span["version"] for span in spans], spans[-1]["end"]) == (length, ["1", "2"], length)
        tokens = [*prompt, *(token for _, token, _ in scored)]
        ids = torch.frombuffer(bytearray(base64.b64decode(reply["routed_experts"])), dtype=torch.int32)
        experts = ids.long().view(len(tokens) - 1 - first_row, served.config.architecture.layers, -1)
        sync = len(prompt) - 1 + spans[0]["end"]
        early, late = experts[: sync - first_row], experts[sync - first_row :]
        assert routing_gap(models["1"], tokens, early, slice(first_row, sync)) < 1e-3
        assert routing_gap(models["2"], tokens, late, slice(sync, -1)) < 1e-3
        assert routing_gap(models["2"], tokens, early, slice(first_row, sync)) > 1e-3  # so the new weights would differ
        for span in spans:
            before = [*prompt, *(token for _, token, _ in scored[: span["start"]])]
            part = {"output_token_logprobs": scored[span["start"] : span["end"]]}
            assert log_prob_gap(models[span["version"]], before, part) < 1e-4


def test_routes_need_their_keys_which_appear_nowhere(served):
    with httpx.Client(base_url=served.engine.client.url, trust_env=False) as plugin:
        ordinary = {"Authorization": f"Bearer {API_KEY}"}
        assert plugin.get("/server_info").status_code == 401
        assert plugin.post("/pause_generation", json={}, headers=ordinary).status_code == 401
        seen = [plugin.get("/server_info", headers=ordinary).raise_for_status().text]
    seen += [path.read_text() for path in served.logs.iterdir()]
    seen += [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert [text for text in seen if KEY in text or API_KEY in text] == []


def test_servers_listen_on_loopback_only(served):
    sockets = [socket for child in psutil.Process().children(recursive=True) for socket in child.net_connections()]
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets if socket.status == "LISTEN"} == {LOOPBACK}


def test_an_external_engine_reports_its_own_size(served):
    external = ExternalEngine(0, served.config, served.engine.client.url.removeprefix("http://"))
    external.start()
    assert external.gpu_count == 1
    scaled = job_flags(served.config.model_dir, "--sglang-json-model-override-args", '{"rope_theta": 7}')
    with pytest.raises(UsageError, match="differ in their rotary embedding"):
        ExternalEngine(0, parse_config([*scaled, *served.config.engine.server_args]), external.client.url).start()


def test_a_request_waits_for_a_removed_engine_until_it_is_added_again(served):
    served.router.remove(served.engine.client.url)
    reply = in_background(lambda: served.generate([1]))
    with pytest.raises(TimeoutError):
        reply.result(timeout=2)
    served.router.add(served.engine.client)
    assert reply.result()["completion_tokens"] == 6
