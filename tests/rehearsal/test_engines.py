"""Real SGLang servers on the null GPU, with the launchers' flags at four layers."""

import re
import time
from functools import partial

import pytest
import torch

from harness import null_gpu
from harness.fp8 import WITH_EXPERTS
from harness.launchers import launcher_flags
from harness.models import tiny_checkpoint
from harness.null_gpu import engine
from harness.shapes import qwen35_shapes
from slimecp.config import parse_config
from slimecp.engine.sync.sender import WeightSender
from slimecp.engine.sync.transport import Receiver
from slimecp.planner.estimate import GIB, RESTING_ENGINE
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_json
from slimecp.system.network import LOOPBACK
from slimecp.system.threads import in_background

pytestmark = pytest.mark.slow

TIMEOUT = 1800
FP8 = "--sglang-quantization fp8 --sglang-kv-cache-dtype fp8_e4m3"
DRAFT = "--sglang-speculative-algorithm EAGLE"


def small_job(folder, size, flags, without=(), draft=False):
    """Fewer graphs than by default, for time's sake."""
    model = qwen35_shapes(folder / "small", size, num_hidden_layers=4)
    given = launcher_flags(f"run-qwen3.5-{size}-128k.sh", folder, draft)
    given = [flag for flag in given if flag not in without]
    given += f"--hf-checkpoint {model} --num-layers 4 --sglang-cuda-graph-max-bs-decode 4 {flags}".split()
    return parse_config([*given, "--device", "cuda"], "plan")


def on_the_null_gpu(function, config, folder, card="sm_90"):
    options = {"card": card, "variables": engine.shared_cards(folder), "compile_kernels": False, "timeout": TIMEOUT}
    return null_gpu.call(function, config, folder, **options)


def refusals(log):
    """The null GPU has no symmetric memory, so SGLang falls back from its own all-reduce to NCCL's."""
    return [line for line in re.findall(r"null GPU: .*", log) if "an expandable segment was shared" not in line]


@pytest.mark.parametrize(("size", "width", "draft"), [("27B", 2, True), ("35B-A3B", 1, False)], ids=["27B", "35B"])
def test_a_launchers_engine_takes_turns_with_the_trainer(tmp_path, size, width, draft):
    flags = f"--rollout-num-gpus-per-engine {width} --sglang-decode-log-interval 1"
    config = small_job(tmp_path, size, flags, draft=draft)
    seen = on_the_null_gpu(engine.rehearse_engine, config, tmp_path)
    log = seen["log"]

    assert seen["versions"] == ["1", "2", "3"]
    assert len(re.findall("Capture target (decode|verify) CUDA graph end", log)) == width
    assert not draft or (seen["verifying_passes"] and "Capture draft decode CUDA graph end" in log)
    assert re.search(r"Decode batch.*cuda graph: True", log)
    assert seen["started"] == pytest.approx(0.8 * 79, rel=0.1)
    assert seen["serving"] == pytest.approx([seen["started"]] * 2, abs=1)
    assert max(seen["released"]) * GIB < RESTING_ENGINE
    assert seen["kept_by_trainer"] == 0
    models = 2 if config.architecture.trains_draft else 1
    assert log.count("handle action=reset_tensors") == 2 * width * models  # the first sync, and one after a release
    assert "not found in params_dict" not in log
    assert refusals(log) == []


def test_an_engine_on_blackwell_quantises_its_checkpoint_and_takes_packed_scales_after_a_release(tmp_path):
    model = tiny_checkpoint(tmp_path / "model", "qwen3_5_moe", dtype=torch.bfloat16, mtp=True, **WITH_EXPERTS)
    flags = f"""--hf-checkpoint {model} {FP8} --colocate --actor-num-gpus-per-node 1 --rollout-max-response-len 512
        --sglang-cuda-graph-max-bs-decode 2 --sglang-max-total-tokens 8192 --sglang-max-running-requests 8
        --sglang-max-mamba-cache-size 64 {DRAFT}"""
    turns = partial(engine.rehearse_engine, iterations=1, weights=True)
    seen = on_the_null_gpu(turns, parse_config(flags.split(), "plan"), tmp_path, "sm_100")

    assert seen["versions"] == ["1", "2"] and seen["verifying_passes"]  # with a draft that no sync restores
    assert max(seen["released"]) * GIB < RESTING_ENGINE
    assert "quant=fp8" in seen["log"] and "not found in params_dict" not in seen["log"]
    assert refusals(seen["log"]) == []


def serve_through_syncs(config, folder):
    with engine.rehearsed_engine(config, folder) as job:
        job.fleet.sync_weights()
        running = in_background(lambda: job.generate(100, tokens=100_000))
        for pause in ("retract", "in_place", None):
            steps = job.log().count("Decode batch")
            while job.log().count("Decode batch") == steps and not running.done():
                time.sleep(0.05)
            if pause:
                job.fleet.sync_weights(pause)
        job.fleet.abort_all()
        spans = running.result(120)["weight_versions"]

        # A trainer that replaces a lost one knows nothing of its group, and SGLang refuses a second of that name.
        job.engine.pause()
        job.engine.client.post("/begin_weight_update", selector="target")
        new_trainer, receivers = WeightSender(job.config, 0, LOOPBACK), [Receiver(job.engine.client, 1, 0)]
        new_trainer.sync(lambda wanted: engine.named_weights(job.config, wanted), receivers, 4)
        job.engine.client.post("/end_weight_update")
        job.engine.resume()
        return [span["version"] for span in spans], job.generate(5), job.log()


def test_an_fp8_engine_on_its_own_gpu_keeps_its_requests_through_syncs(tmp_path):
    flags = f"""{FP8} --rollout-num-gpus 1 --rollout-num-gpus-per-engine 1 --use-rollout-routing-replay
        --sglang-max-total-tokens 262144 --sglang-cuda-graph-max-bs-prefill 16"""
    config = small_job(tmp_path, "35B-A3B", flags, without=["--colocate"])
    versions, reply, log = on_the_null_gpu(serve_through_syncs, config, tmp_path)

    assert versions == ["1", "2", "3"]
    assert reply["weight_version"] == "4" and reply["routed_experts"]
    assert log.count("init custom process group") == 2
    (pinned,) = re.findall(r"HostCache\[routed_experts\] allocated: .* size=([\d.]+) GB", log)
    assert plan_json(make_plan(config))["engine_routing_host_gib"] == float(pinned) > 0
    assert refusals(log) == []
