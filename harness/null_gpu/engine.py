"""A real SGLang engine on the null GPU, started, synced and stopped by the job's own code. Use it from inside.

The trainer's ranks are played by processes that run the real sender on tensors of the real names and shapes. This
process is the driver and rank 0. Nothing is undone: use a process of its own.
"""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import sys
import sysconfig
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from slimecp.blocks.model_table import draft_table, weight_table
from slimecp.blocks.mtp import with_mtp
from slimecp.blocks.table import table_tensors
from slimecp.cli.quickstart.model import write_checkpoint
from slimecp.engine.client import Endpoint
from slimecp.engine.fleet import EngineFleet
from slimecp.engine.host import EngineHost
from slimecp.engine.router.handle import Router
from slimecp.engine.server import EngineNode, ManagedEngine
from slimecp.engine.sync.protocol import SyncSource
from slimecp.engine.sync.sender import WeightSender
from slimecp.system.network import LOOPBACK
from slimecp.system.threads import for_each

GIB = 2**30
_PACKAGES = Path(sysconfig.get_path("purelib"))


def shared_cards(folder):
    """The variables with which the process sees what the engine holds."""
    return {"NULL_GPU_SHARED": str(Path(folder, "cards"))}


def rehearse_engine(config, folder, iterations=2, weights=False):
    """Takes one engine of a job through its turns. Sizes are in GiB, of the fullest of its cards."""
    with rehearsed_engine(config, folder, weights) as job:
        figures = {"started": job.held(), "serving": [], "released": [], "versions": []}
        job.fleet.sync_weights()
        for _ in range(iterations):
            figures["versions"] += {reply["weight_version"] for reply in for_each((5, 300), job.generate)}
            figures["serving"].append(job.held())
            if config.cluster.offload_rollout:
                job.fleet.release_memory()
                figures["released"].append(job.held())
            job.fleet.sync_weights()
        figures["versions"].append((reply := job.generate(5))["weight_version"])
        settings = job.engine.client.settings()
        return figures | {
            "kept_by_trainer": job.trainer.allocated(),
            "cached_tokens": settings["max_total_num_tokens"],
            "running_requests": settings["internal_states"][0]["effective_max_running_requests_per_dp"],
            "verifying_passes": reply.get("spec_verify_ct", 0),
            "log": job.log(),
        }


@contextlib.contextmanager
def rehearsed_engine(config, folder, weights=False):
    """Without `weights`, `config.json` is all that is read. The process must share the cards: see `shared_cards`."""
    job = _Job(config if weights else _with_a_checkpoint(config, Path(folder, "served")), Path(folder, "logs"))
    try:
        job.fleet.start()
        yield job
    except Exception as error:
        error.add_note(f"End of the engine's log:\n{job.log()[-12000:]}")
        raise
    finally:
        job.fleet.stop()


class _Job:
    def __init__(self, config, logs):
        width, colocated = config.cluster.rollout_num_gpus_per_engine, config.cluster.colocate
        self.config, self._logs = config, logs
        self._cards = range(width) if colocated else range(1, width + 1)
        self.trainer = _Trainer(config, width if colocated else 1)
        _set_up_the_node(config, logs)
        node = EngineNode(EngineHost(), LOOPBACK, tuple(map(str, self._cards)), threads=1)
        self.engine = ManagedEngine(0, config, [node], logs, None)
        source = SyncSource.of(config, self.trainer)
        self.fleet = EngineFleet(config, [self.engine], Router(config, logs), source)

    def generate(self, prompt_length, tokens=4):
        router = Endpoint("router", f"http://{self.fleet.router_ip}:{self.fleet.router_port}", 300)
        body = {"input_ids": [prompt_length % 200] * prompt_length, "return_logprob": True}
        body["sampling_params"] = {"max_new_tokens": tokens, "temperature": 1.0, "ignore_eos": True}
        body["return_routed_experts"] = self.config.routing.use_rollout_routing_replay
        return router.call("POST", "/generate", body)["meta_info"]

    def held(self):
        """An engine answers when its first rank is done, so the other cards get time to catch up."""
        deadline = time.monotonic() + 60
        while True:
            sizes = [(total - free) / GIB for free, total in map(torch.cuda.mem_get_info, self._cards)]
            if max(sizes) - min(sizes) < 0.5 or time.monotonic() > deadline:
                return max(sizes)
            time.sleep(0.1)

    def log(self):
        return "".join(path.read_text(errors="replace") for path in self._logs.glob("engine-*.log"))


class _Trainer:
    """The ranks that take part in one engine's sync."""

    rollouts_trained = 0

    def __init__(self, config, ranks):
        self._config, self._others = config, []
        store = Path(config.model_dir, "store")
        for rank in range(1, ranks):
            ours, theirs = multiprocessing.Pipe()
            serve = multiprocessing.get_context("fork").Process
            serve(target=self._serve, args=(store, rank, ranks, theirs), daemon=True).start()
            theirs.close()
            self._others.append(ours)
        self._join(store, 0, ranks)

    def check_alive(self):
        pass

    def send_weights(self, receivers, version):
        return self._on_all("_send", receivers, version)[0]

    def allocated(self):
        return max(self._on_all("_allocated"))

    def _on_all(self, method, *args):
        for other in self._others:
            other.send((method, args))
        try:
            own = getattr(self, method)(*args)
        finally:
            theirs = [other.recv() for other in self._others]
        return [own, *theirs]

    def _serve(self, store, rank, ranks, connection):
        self._join(store, rank, ranks)
        while True:
            method, args = connection.recv()
            connection.send(getattr(self, method)(*args))

    def _join(self, store, rank, ranks):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", store=dist.FileStore(str(store), ranks), rank=rank, world_size=ranks)
        self._sender = WeightSender(self._config, rank, LOOPBACK)

    def _send(self, receivers, version):
        return self._sender.sync(lambda wanted: named_weights(self._config, wanted), receivers, version)

    def _allocated(self):
        torch.cuda.ipc_collect()
        return torch.cuda.memory_allocated() / GIB


def named_weights(config, wanted):
    """What a trainer's ranks gather for a sync."""
    sent = [
        (entry, getattr(torch, "float32" if entry.float32 else config.dtype))
        for entry in weight_table(config.architecture)
    ]
    for transform in wanted.transforms:
        sent = [made for given in sent for made in transform.outputs(*given)]
    for entry, dtype in sent:
        for tensor in entry.tensors:
            yield tensor.name, torch.empty(tensor.shape, dtype=dtype, device="cuda")


def _with_a_checkpoint(config, folder):
    """A released checkpoint's files, but each tensor is a name only. So the engine is told to make its weights up."""

    def save(model, _):
        model.config.architectures = [type(model).__name__]
        if (vision := getattr(model.config, "vision_config", None)) and not config.architecture.tower:
            vision.num_heads, vision.hidden_size = 16, 128  # a released tower's heads, which an engine's ranks divide
        model.config.save_pretrained(folder)
        head = table_tensors(draft_table(with_mtp(config.architecture))) if config.architecture.mtp_layer else ()
        names = [*model.state_dict(), *head]
        save_file({name: torch.zeros(1, device="cpu") for name in names}, folder / "model.safetensors")

    stated = json.loads((config.model_dir / "config.json").read_text())
    shapes = stated.get("text_config", stated)
    shapes = {key: value for key, value in shapes.items() if key not in ("model_type", "rope_parameters")}
    if config.architecture.tower:
        shapes["vision_config"] = {"num_position_embeddings": 2304} | stated["vision_config"]
    with torch.device("meta"):
        write_checkpoint(
            folder,
            stated["model_type"],
            shapes,
            prepare=lambda model: SimpleNamespace(save_pretrained=lambda to: save(model, to)),
        )
    engine = replace(config.engine, server_args=(*config.engine.server_args, "--sglang-load-format", "dummy"))
    return replace(config, checkpoint=replace(config.checkpoint, hf_dir=folder), engine=engine)


def _set_up_the_node(config, logs):
    model_type = json.loads((config.model_dir / "config.json").read_text())["model_type"]
    models = {module.name for module in pkgutil.iter_modules([str(_PACKAGES / "sglang/srt/models")])}
    os.environ.update(
        CUDA_HOME=str(_PACKAGES / "nvidia/cu13"),
        HOME=str(logs),  # for the caches of SGLang and FlashInfer
        SGLANG_NCCL_SO_PATH=os.environ["LD_PRELOAD"],
        # These only save time.
        SGLANG_JIT_DEEPGEMM_PRECOMPILE="0",
        SGLANG_DISABLED_MODEL_ARCHS=",".join(
            name for name in models if not model_type.startswith(name.removesuffix("_mtp"))
        ),
        TORCHDYNAMO_DISABLE=str(int(os.environ["NULL_GPU_COMPILES"] != "1")),
    )
    site = str(Path(__file__).with_name("site"))
    sys.path[:] = [site, *(entry for entry in sys.path if entry != site)]  # a server imports what this process can
