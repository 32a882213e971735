"""Real FP8 engines. transformers, reading the exported FP8 folder, says what they must compute.

Most tests share one that starts from a plain checkpoint with experts, at TP2, with scales packed as on Blackwell.
"""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from harness.fp8 import WHOLE_BLOCKS, WITH_EXPERTS, as_released_in_fp8, load_dequantised
from harness.models import load_reference, tiny_checkpoint
from harness.oracle import text_weights
from harness.ranks import run_ranks
from harness.shards import empty_shards
from slimecp.blocks.model_table import weight_table
from slimecp.engine.router.handle import Router
from slimecp.engine.sync.proof import check_fp8
from slimecp.engine.sync.sender import WeightSender
from slimecp.engine.sync.transport import DiskTransport, StreamTransport
from slimecp.errors import JobError
from slimecp.system.network import LOOPBACK
from slimecp.weights.fp8 import Fp8Format, engine_format
from slimecp.weights.hf_export import export_hf
from slimecp.weights.hf_load import load_hf_weights
from slimecp.weights.shards import Gathering, WeightGatherer
from tests.engine.setups import job_config, local_engine
from tests.engine.test_real_engine import Served, log_prob_gap, prompts

pytestmark = pytest.mark.slow  # they need an engine of their own
FLAGS = """--sglang-quantization fp8 --sglang-fp8-gemm-backend deep_gemm --rollout-num-gpus-per-engine 2
    --actor-num-gpus-per-node 2 --tensor-model-parallel-size 2 --expert-model-parallel-size 2
    --update-weight-buffer-size 100000"""


@contextmanager
def serving(config, logs):
    served = Served(config, local_engine(config, logs), Router(config, logs), logs)
    fleet = served.fleet(None)
    try:
        fleet.start()
        served.at_start = served.checksums(), served.generate(prompts(40)[0])
        yield served
    finally:
        fleet.stop()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_5_moe", **WITH_EXPERTS)
    with serving(job_config(model, *FLAGS.split()), tmp_path_factory.mktemp("logs")) as served:
        yield served


def from_two_ranks(served, folder, sends, spoil=None):
    """`spoil` stands between the gathering and the buckets, in place of what makes FP8 of it."""
    config = served.config

    def send(receivers, version):
        table = weight_table(config.architecture, 2)
        shards = empty_shards(config, table, dist.get_rank())
        load_hf_weights(folder, config.architecture, table, shards)
        gatherer, sender = (
            WeightGatherer(table, shards, torch.device("cpu")),
            WeightSender(config, dist.get_rank(), LOOPBACK),
        )
        if spoil:
            return sender.send(spoil(gatherer.named_tensors(None, Gathering())), receivers, version)
        return sender.sync(lambda wanted: gatherer.named_tensors(None, wanted), receivers, version)

    def stream(receivers, version):
        sends.append(version)
        return run_ranks(2, send, receivers, version, timeout=300)[0]

    return served.fleet(StreamTransport(stream, config.architecture))


def export(served, weights, folder, fp8):
    tensors = text_weights(load_reference(weights)).items()
    export_hf(tensors, served.config.model_dir, folder, served.config.architecture, fp8=fp8)
    return folder


def gap(served, weights, folder, reply=None):
    model = load_dequantised(export(served, weights, folder, Fp8Format(scales="power_of_two")))
    return log_prob_gap(model, prompts(40)[0], reply or served.generate(prompts(40)[0]))


def test_it_starts_with_the_bytes_that_a_sync_sends(served, tmp_path):
    origin, sends, (checksums, reply) = served.config.model_dir, [], served.at_start
    assert (
        gap(served, origin, tmp_path, reply) < 1e-4 < 1e-2 < log_prob_gap(load_reference(origin), prompts(40)[0], reply)
    )
    from_two_ranks(served, origin, sends).sync_weights()
    assert served.checksums() == checksums and len(sends) == 1


def test_it_follows_new_weights_from_the_ranks(served, checkpoint, tmp_path):
    trained = checkpoint("qwen3_5_moe", seed=1, **WITH_EXPERTS)
    from_two_ranks(served, trained, []).sync_weights()
    assert gap(served, trained, tmp_path) < 1e-4


def test_it_follows_new_weights_from_the_disk(served, checkpoint, tmp_path):
    trained, fp8 = checkpoint("qwen3_5_moe", seed=2, **WITH_EXPERTS), engine_format(served.config)
    served.fleet(DiskTransport(tmp_path, lambda folder: export(served, trained, folder, fp8))).sync_weights()
    assert gap(served, trained, tmp_path / "oracle") < 1e-4


@pytest.mark.parametrize("fault", ["codes without scales", "unquantised weights"])
def test_the_proof_catches_what_sglang_reports_as_a_success(served, fault):
    def spoil(weights):
        if fault == "unquantised weights":
            return weights
        return (each for each in engine_format(served.config).for_engines(weights) if "_scale_inv" not in each[0])

    with pytest.raises(JobError, match=r"unset: .*in_proj_qkvz\.weight.*w13_weight"):
        from_two_ranks(served, served.config.model_dir, [], spoil).sync_weights()


def test_the_proof_catches_a_matrix_for_which_the_engine_has_no_scales(served):
    checksums, shape = served.at_start[0], served.config.architecture
    check_fp8(served.engine.client, shape, [checksums])
    with_another = [checksums | {"model.layers.9.mlp.down_proj.weight": ""}]
    with pytest.raises(JobError, match=r"not have these in block FP8: model\.layers\.9\.mlp\.down_proj\.weight$"):
        check_fp8(served.engine.client, shape, with_another)
    check_fp8(served.engine.client, replace(shape, stored_in_fp8=True), with_another)


def test_a_released_dense_checkpoint_gets_its_own_bytes_back_and_then_new_ones(checkpoint, tmp_path):
    origin = as_released_in_fp8(checkpoint("qwen3_5", **WHOLE_BLOCKS), tmp_path / "released")
    config = job_config(origin, "--actor-num-gpus-per-node", "2", "--tensor-model-parallel-size", "2")
    trained, sends, prompt = checkpoint("qwen3_5", seed=1, **WHOLE_BLOCKS), [], prompts(40)[0]
    with serving(config, tmp_path / "logs") as served:
        checksums, reply = served.at_start
        assert log_prob_gap(load_dequantised(origin), prompt, reply) < 1e-4
        from_two_ranks(served, origin, sends).sync_weights()
        assert served.checksums() == checksums and len(sends) == 1

        from_two_ranks(served, trained, []).sync_weights()
        exported = export(served, trained, tmp_path / "exported", engine_format(config))
        assert log_prob_gap(load_dequantised(exported), prompt, served.generate(prompt)) < 1e-4
