import json
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks import exposed_communication
from harness.shapes import REFERENCE_JOB, qwen35_shapes
from slimecp.blocks.recomputation import StageShare
from slimecp.config import parse_config
from slimecp.planner import step_time
from slimecp.planner.estimate import stage_stacks
from slimecp.planner.hardware import DEFAULT_GPU
from slimecp.planner.links import LINK_EFFICIENCY, Links
from slimecp.planner.plan import make_plan
from slimecp.planner.report import plan_json, plan_text
from slimecp.planner.shapes import RankShape


@pytest.fixture
def time_of(config_for):
    return lambda size, *flags, **options: make_plan(config_for(size, *flags, **options)).time


def test_one_card_takes_about_six_flops_per_parameter_and_token(time_of):
    flags = "--actor-num-gpus-per-node 1 --rollout-max-context-len 2048 --micro-batch-size 4 --global-batch-size 64"
    time = time_of("llama-3B", flags, "--gpu-memory-gib 200")
    products = 6 * 3.21e9 * 64 * 2048 / (989e12 * step_time.PRODUCT_EFFICIENCY)
    assert 1.05 * products < time.parts.compute < 1.4 * products  # attention and elementwise work come on top
    assert (time.micro_batches, time.parts.communication) == (16, 0)
    assert time.parts.pipeline_idle == pytest.approx(0, abs=1e-9)


def test_an_even_pipeline_idles_as_the_textbook_says(config_for):
    flags = "--pipeline-model-parallel-size 4 --actor-num-gpus-per-node 4 --rollout-max-context-len 131072"
    for count in (1, 4, 32):
        config = config_for("27B", flags, f"--global-batch-size {count}")
        parts = step_time.Clock(config, DEFAULT_GPU).step(config, 131072).parts
        head = 0.13  # the last stage has that much more than the mean
        assert 3 / count * 0.99 <= parts.pipeline_idle / parts.compute <= 3 / count + head


def test_links_within_and_between_nodes(config_for):
    links = Links(config_for("35B-A3B", REFERENCE_JOB, "--expert-model-parallel-size 16"), DEFAULT_GPU)
    gigabytes_per_second = {
        group: 1 / links.seconds(group, 1e9) / LINK_EFFICIENCY for group in ("tp", "cp", "ep", "pp")
    }
    # Two of a CP group's ranks share a node; 8 of the 15 other expert ranks are on the other one.
    assert gigabytes_per_second == pytest.approx({"tp": 450, "cp": 2 * 50, "ep": 50 * 15 / 8, "pp": 50}, rel=0.01)


def test_each_cost_shows_in_its_own_part(time_of):
    plain = time_of("27B", REFERENCE_JOB)
    assert plain.parts.log_prob_passes == 0
    assert 0.25 < time_of("27B", REFERENCE_JOB, "--use-kl-loss").parts.log_prob_passes / plain.parts.compute < 0.45
    assert time_of("27B", REFERENCE_JOB, "--optimizer-cpu-offload").parts.optimizer > plain.parts.optimizer
    slow = time_of("27B", REFERENCE_JOB, "--gpu-network-gbps 50")
    assert (slow.parts.compute, slow.parts.communication > 3 * plain.parts.communication) == (plain.parts.compute, True)
    lora = time_of("27B", REFERENCE_JOB, "--lora-rank 8 --target-modules all-linear").parts
    assert lora.compute < 0.9 * plain.parts.compute and lora.optimizer < 0.05 * plain.parts.optimizer
    auto = time_of("27B", REFERENCE_JOB, "--recompute-granularity auto")
    assert 1 < auto.executed_over_model_flops <= 1.12 < plain.executed_over_model_flops <= 1.19
    assert auto.mfu > plain.mfu


def test_overlap_halves_the_exposed_communication(tmp_path):
    nothing_kept, full, _ = exposed_communication.rows(tmp_path)
    assert full["with, ms"] <= nothing_kept["without overlap, ms"] / 2


def test_the_plan_marks_its_time_as_an_estimate_and_names_a_faster_layout(config_for):
    plan = make_plan(config_for("27B", REFERENCE_JOB))
    text, result = plan_text(plan), json.loads(json.dumps(plan_json(plan)))
    step = result["estimated_step"]
    assert sum(step["parts_seconds"].values()) == pytest.approx(step["seconds"], abs=0.01)
    assert f"Estimated step time: {step['seconds']:.1f} s" in text
    assert step["basis"].startswith("An estimate, not a timing") and step["basis"] in text
    assert (result["fits"], result["suggestions"]) == (True, [])
    assert result["fastest"]["flags"] in text
    assert result["fastest"]["estimated_step_seconds"] < step["seconds"]


def test_the_modelled_bytes_are_those_that_a_rank_exchanges(tmp_path):
    from benchmarks import one_rank

    shapes = qwen35_shapes(tmp_path, "35B-A3B", **one_rank.TOY | one_rank.TOY_EXPERTS | {"hidden_size": 128})
    flags = f"{REFERENCE_JOB} --expert-model-parallel-size 8 --fp32 --rollout-max-context-len 4096 --num-rollout 9"
    config = parse_config(["--hf-checkpoint", str(shapes), *flags.split()], "plan")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        received = child.submit(one_rank.measure, config, 0, 1, 1).result()["received_bytes_per_step"]
    plan, modelled = make_plan(config), Counter()
    stage = StageShare(stage_stacks(config)[0], RankShape(config, plan.work).share)
    once = [each for layer in stage.layers for each in layer.exchanges(stage.share)]
    for each in [*once, *stage.repeated_exchanges(plan.stages[0].runs)]:
        modelled[each.group] += each.size
    groups = {"tp": "TENSOR_MODEL", "cp": "CONTEXT", "ep": "EXPERT_MODEL"}
    # The model leaves out the embedding's exchange, and the routing weights that travel beside the tokens.
    assert modelled == pytest.approx(
        {key: received[f"{name}_PARALLEL_GROUP"] for key, name in groups.items()}, rel=0.08
    )
