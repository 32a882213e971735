"""Passed-through flags, and our own command lines, against the parsers of the pinned SGLang and router."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest

from harness.models import tiny_checkpoint
from harness.shapes import qwen35_shapes
from slimecp.cli.quickstart.model import add_mtp_head
from slimecp.engine import plugin_attributes
from slimecp.engine.command import ServerAddress, server_arguments, server_environment
from slimecp.engine.options import _parser
from slimecp.errors import UsageError
from tests.engine.setups import job_config, job_flags, shapes_only

EAGLE = "--sglang-speculative-algorithm EAGLE"
DISK = f"--update-weight-transport disk --update-weight-disk-dir /exports {EAGLE}"
LAUNCHER_FLAGS = """
    --sglang-mem-fraction-static 0.7 --sglang-cuda-graph-bs 1 2 4 --sglang-mamba-scheduler-strategy extra_buffer
    --sglang-speculative-algorithm EAGLE --sglang-speculative-num-steps 3 --sglang-speculative-eagle-topk 1
    --sglang-speculative-num-draft-tokens 4 --sglang-max-running-requests=24 --sglang-expert-parallel-size 2
    --sglang-enable-dp-attention --sglang-dp-size 2 --sglang-enable-dp-lm-head --sglang-moe-dense-tp-size 1
    --rollout-num-gpus-per-engine 2 --actor-num-gpus-per-node 2 --colocate
"""


@pytest.fixture
def configured(tmp_path):
    return lambda flags, device="cpu": replace(job_config(shapes_only(tmp_path), *flags.split()), device=device)


def as_sglang_reads(config):
    address = ServerAddress("127.0.0.1", 4000, 4001, "127.0.0.1:4002")
    return _parser("sglang").parse_args(server_arguments(config, address, nodes=2, node_rank=1, seed=5))


def test_a_launchers_flags_reach_a_gpu_server_under_their_present_names(configured, caplog):
    with caplog.at_level(logging.INFO):
        server = as_sglang_reads(configured(LAUNCHER_FLAGS, "cuda"))
    assert (server.cuda_graph_bs_decode, server.mamba_radix_cache_strategy) == ([1, 2, 4], "extra_buffer")
    assert (server.mem_fraction_static, server.speculative_algorithm, server.ep_size) == (0.7, "EAGLE", 2)
    assert (server.tp_size, server.nnodes, server.node_rank, server.device) == (2, 2, 1, "cuda")
    assert server.enable_memory_saver and server.enable_draft_weights_cpu_backup and server.disable_prefill_cuda_graph
    assert server_environment(configured(LAUNCHER_FLAGS, "cuda"))["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] == "1"
    assert not server.trust_remote_code and not server.disable_overlap_schedule
    assert "--sglang-cuda-graph-bs is now called --sglang-cuda-graph-bs-decode" in caplog.text


def test_a_cpu_server_leaves_out_gpu_options_and_says_so(configured, caplog):
    with caplog.at_level(logging.INFO):
        server = as_sglang_reads(configured(LAUNCHER_FLAGS))
    assert (server.cuda_graph_bs_decode, server.max_running_requests) == (None, 24)
    assert server.speculative_algorithm == "EAGLE" and not server.enable_memory_saver
    assert "No effect on a CPU: --sglang-mem-fraction-static, --sglang-cuda-graph-bs" in caplog.text


def test_a_gpu_engines_cache_and_batch_are_sized_for_the_job_unless_told(tmp_path):
    def server(flags):
        job = ["--rollout-max-context-len", 131072, *flags.split()]
        return as_sglang_reads(replace(job_config(qwen35_shapes(tmp_path, "27B"), *job), device="cuda"))

    assert (server("").mamba_full_memory_ratio < 0.2, server("").max_running_requests) == (True, None)
    assert server("--sglang-mamba-full-memory-ratio 2").mamba_full_memory_ratio == 2
    assert server("--sglang-speculative-algorithm EAGLE --sglang-server-concurrency 200").max_running_requests == 200
    assert server("--sglang-speculative-algorithm EAGLE --sglang-max-running-requests 9").max_running_requests == 9


def test_the_users_flag_outranks_our_default(configured):
    assert as_sglang_reads(configured("--sglang-max-total-tokens 777")).max_total_tokens == 777


def test_plugins_see_typed_values_defaults_and_old_names_but_no_keys(configured):
    flags = "--sglang-cuda-graph-bs 8 --sglang-api-key secret --sglang-ep 1 --router-policy round_robin"
    attributes = plugin_attributes(configured(flags))
    assert attributes["sglang_cuda_graph_bs"] == attributes["sglang_cuda_graph_bs_decode"] == [8]
    assert (attributes["sglang_dp_size"], attributes["router_policy"]) == (1, "round_robin")
    assert "secret" not in repr(attributes)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sglang-mem-fraction-statc 0.7", "did you mean --sglang-mem-fraction-static"),
        ("--sglang-mem-fraction 0.7", "unknown flag --sglang-mem-fraction"),
        ("--sglang-mem-fraction-static most", "--sglang-mem-fraction-static: invalid"),
        ("--sglang-mem-fraction-static", "--sglang-mem-fraction-static: expected one argument"),
        ("--sglang-enable-dp-lm-head true", "--sglang-enable-dp-lm-head does not take the value 'true'"),
        ("--sglang-port 30000", "--sglang-port is not supported: the job places"),
        ("--sglang-tensor-parallel-size 4", "--rollout-num-gpus-per-engine"),
        ("--sglang-pp-size 2", "--sglang-pp-size is not supported"),
        ("--sglang-dp-size 2", "needs --sglang-enable-dp-attention"),
        (f"{DISK} --sglang-speculative-draft-model-path /drafts/eagle", "the separate draft model /drafts/eagle"),
        (f"{EAGLE} --sglang-speculative-num-steps 2", "give both --sglang-speculative-num-steps and"),
        (f"{EAGLE} --sglang-speculative-num-steps 2 --sglang-speculative-eagle-topk 4", "a tree, which needs a GPU"),
        (f"{EAGLE} --sglang-speculative-accept-threshold-acc 0.5", "accept-threshold-acc needs a GPU"),
        (f"{EAGLE} --sglang-speculative-draft-model-path /drafts/eagle", "the checkpoint's own MTP head"),
        ("--sglang-speculative-algorithm NGRAM", "the checkpoint's own MTP head"),
        ("--router-polcy random", "did you mean --router-policy"),
        ("--router-policy fastest", "--router-policy: invalid choice"),
    ],
)
def test_a_bad_flag_is_refused_by_name(configured, flags, message):
    with pytest.raises(UsageError, match=message):
        plugin_attributes(configured(flags))


def test_the_disk_transport_takes_the_checkpoints_own_draft_head(configured, tmp_path):
    for flags in (DISK, f"{DISK} --sglang-speculative-draft-model-path {tmp_path}"):
        assert as_sglang_reads(configured(flags, "cuda")).speculative_algorithm == "EAGLE"


def test_speculation_needs_a_head_or_a_draft_that_no_sync_overwrites(tmp_path):
    def on_a_gpu(flags):
        return plugin_attributes(replace(job_config(tmp_path, *flags.split()), device="cuda"))

    tiny_checkpoint(tmp_path)
    separate = f"{EAGLE} --sglang-speculative-draft-model-path /drafts/eagle"
    assert on_a_gpu(separate)["sglang_speculative_draft_model_path"] == "/drafts/eagle"
    with pytest.raises(UsageError, match=r"algorithm nextn drafts with the MTP head, and .* has none"):
        on_a_gpu("--sglang-speculative-algorithm nextn")
    add_mtp_head(tmp_path)
    assert on_a_gpu(EAGLE)["sglang_speculative_algorithm"] == "EAGLE"
    with pytest.raises(UsageError, match="threshold-single below 1 favours the draft's guesses"):
        on_a_gpu(f"{EAGLE} --sglang-speculative-accept-threshold-single 0.9")
    with pytest.raises(UsageError, match="--mtp-num-layers cannot be used with the separate draft"):
        on_a_gpu(f"{separate} --mtp-num-layers 1")


def test_without_such_flags_the_driver_imports_neither_sglang_nor_torch(tmp_path):
    program = (
        "import sys, slimecp.cluster, slimecp.config, slimecp.engine;"
        "slimecp.engine.plugin_attributes(slimecp.config.parse_config(sys.argv[1:]));"
        "print({'sglang', 'torch', 'megatron'} & sys.modules.keys())"
    )
    flags = job_flags(shapes_only(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", program, *flags], text=True).strip() == "set()"


def test_engines_record_their_experts_unless_prefill_is_not_chunked(configured):
    def replaying(flags):
        config = configured(flags, "cuda")
        return replace(config, routing=replace(config.routing, use_rollout_routing_replay=True))

    for flags in ("", LAUNCHER_FLAGS, "--sglang-chunked-prefill-size 4096"):
        assert as_sglang_reads(replaying(flags)).enable_return_routed_experts
    with pytest.raises(UsageError, match="needs a positive --sglang-chunked-prefill-size"):
        plugin_attributes(replaying("--sglang-chunked-prefill-size -1"))
