"""The planner against traces of the real trainer, and what those traces must show. Layers are cut to save time."""

import pytest

from benchmarks.memory_trace import trace_first_mixer, trace_stage
from harness.launchers import launcher_flags
from harness.training import layout_flags as layout
from slimecp.blocks.recomputation import StageShare
from slimecp.config import parse_config
from slimecp.planner.estimate import stage_stacks
from slimecp.planner.flops import forward_flops
from slimecp.planner.mtp import mtp_flops
from slimecp.planner.parameters import ParameterCounts
from slimecp.planner.pieces import OPTIMIZER_PIECE
from slimecp.planner.plan import make_plan
from slimecp.planner.shapes import RankShape

FULL = "--recompute-granularity full"
SFT = "--loss-type sft_loss --disable-compute-advantages-and-returns --debug-train-only --val-size 8 --eval-interval 1"
LORA = "--lora-rank 32 --target-modules all-linear"
MTP = "--mtp-num-layers 1 --enable-mtp-training"
PLANNED_AS = {
    "ref_log_probs": "log_probs",
    "actor_train": "backward",
    "optimizer": "optimizer_step",
    "gather_weights": "weight_sync",
}
JOBS = {
    "reference": ("27B", 8, 131_072, layout(4, 2, 8, sp=True), f"{FULL} --use-kl-loss --entropy-coef 0.01"),
    "auto": ("27B", 8, 131_072, layout(4, 2, 8, sp=True), "--recompute-granularity auto --gpu-memory-gib 16"),
    "1M": ("27B", 4, 1 << 20, layout(4, 1, 8, sp=True), f"{FULL} {SFT}"),
    "experts": ("35B-A3B", 4, 131_072, layout(4, 1, 8, ep=8), f"{FULL} --optimizer-cpu-offload"),
    "experts kept": ("35B-A3B", 2, 16_384, layout(1, 2, 1, 4, ep=4), ""),
    "selective": ("4B", 4, 32_768, layout(), "--recompute-granularity selective --use-precision-aware-optimizer"),
    "no recompute": ("9B", 4, 65_536, layout(2, 1, 2, 2), SFT),
    "runs of two": ("0.8B", 4, 262_144, layout(4, 1, 2, sp=True), f"{FULL} --recompute-num-layers 2"),
    "block, packed": (
        *("27B", 4, 16_384, layout(8, 1, 4, sp=True)),
        f"{FULL} --recompute-method block --recompute-num-layers 2 --use-dynamic-batch-size --max-tokens-per-gpu 32768",
    ),
    "three stages": ("llama-3B", 3, 8192, layout(1, 3, 1, 2), f"{FULL} --micro-batch-size 4"),
    "lora": ("27B", 4, 131_072, layout(2, 1, 4, sp=True), f"{FULL} --use-kl-loss {LORA}"),
    "retnet, frozen": ("retnet-3B", 2, 131_072, layout(2, 1, 2), f"{SFT} --freeze-params-name-list embedding fc2"),
    "Mamba-2": ("nemotron", 1, 1 << 20, layout(2, 1, 4, sp=True), ""),
    "Nemotron": ("nemotron", 7, 1 << 20, layout(2, 1, 8, ep=8), FULL),
    "KDA": ("kimi-linear", 1, 1 << 19, layout(2, 1, 4, sp=True), ""),
    "Kimi Linear": ("kimi-linear", 4, 1 << 20, layout(2, 1, 8, ep=8), FULL),
    "latent experts": ("nemotron, latent", 2, 32_768, layout(1, 1, 2, ep=2), ""),
    "MTP": ("27B", 4, 131_072, layout(4, 2, 8, sp=True), f"{FULL} {MTP}"),
    "MTP, experts": ("35B-A3B", 1, 131_072, layout(2, 1, 4, ep=8), f"{FULL} {MTP}"),
    "MTP, lora": ("27B", 1, 131_072, layout(2, 1, 4, sp=True), f"{FULL} {MTP} {LORA}"),
    "latent": ("glm4.7-30B-A3B", 2, 131_072, layout(2, 1, 4, ep=8), f"{FULL} --use-kl-loss"),
    "latent, uneven widths": ("moonlight", 1, 32_768, layout(2, 1, 2), ""),
    "output norms": ("glm4-9B", 2, 32_768, layout(2, 1, 2, sp=True), ""),
    "float32": ("llama-3B", 2, 8192, layout(), "--fp32 --use-kl-loss"),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_the_plan_matches_the_trace(config_for, job):
    size, layers, tokens, split, flags = JOBS[job]
    config = config_for(size, *split, flags, "--rollout-max-context-len", tokens, layers=layers)
    plan = make_plan(config)
    rank = RankShape(config, plan.work)
    for index, stage in enumerate(plan.stages):
        traces = trace_stage(config, plan.work, index)
        assert {PLANNED_AS.get(name, name) for name in traces} == set(stage.phases)
        for name, trace in traces.items():
            assert stage.phases[PLANNED_AS.get(name, name)].tensors == pytest.approx(trace.peak, rel=0.1), (index, name)
            assert trace.largest < rank.columns(rank.vocabulary) / 2 or name == "gather_weights"

        # Weights are easy to count and would hide an error, so what comes on top must match by itself.
        backward, state = stage.phases["backward"], next(iter(traces.values())).resident
        assert backward.weights + backward.gradients + backward.optimizer == pytest.approx(state, rel=0.01)
        assert backward.activations + backward.working == pytest.approx(traces["actor_train"].peak - state, rel=0.1)

        if job in ("reference", "auto", "runs of two", "three stages"):
            work = StageShare(stage_stacks(config)[index], rank.share)
            forward = traces["log_probs"].flops
            head = forward - work.forward_flops  # which is made twice
            executed = 3 * forward + head + work.repeated_flops(stage.runs)
            assert traces["actor_train"].flops == pytest.approx(executed, rel=0.01)

        step = traces["optimizer"]
        assert step.largest <= 4 * OPTIMIZER_PIECE
        assert step.peak - step.resident <= 5 * 4 * OPTIMIZER_PIECE
        if "validation" in traces:
            assert traces["validation"].peak <= traces["actor_train"].peak


def test_a_loss_of_ones_own_adds_under_a_gib(config_for):
    def peak(flags=""):
        config = config_for("27B", *layout(4, 1, 8, sp=True), FULL, "--rollout-max-context-len 131072", flags, layers=1)
        return trace_stage(config, make_plan(config).work, 0)["actor_train"].peak

    assert abs(peak("--loss-type custom_loss --custom-loss-function-path rollout.sapo.loss") - peak()) < 2**30


def test_the_mtp_head_adds_under_7_percent_to_the_27bs_flops(config_for):
    def job(flags="", layers=1):
        split = layout(4, 1, 8, sp=True)
        return config_for("27B", *split, FULL, "--rollout-max-context-len 131072", flags, layers=layers)

    config, work = job(MTP), make_plan(job()).work
    added = trace_stage(config, work, 0)["actor_train"].flops - trace_stage(job(), work, 0)["actor_train"].flops
    share, model = RankShape(config, work).share, job(layers=64).architecture
    logits = share.flops(2 * model.hidden_size * model.vocab_size)
    assert added == pytest.approx(3 * (sum(mtp_flops(config, share)) + logits), rel=0.01)
    assert added * config.world_size < 0.07 * 3 * forward_flops(model, 131_072, 131_072)


def test_the_baseline_holds_logits_and_the_whole_context(config_for):
    config = config_for("27B", *layout(4, 1, 8, sp=True), FULL, "--rollout-max-context-len 131072", layers=1)
    plan = make_plan(config)
    rank, traces = RankShape(config, plan.work), trace_stage(config, plan.work, 0, baseline=True)
    assert traces["log_probs"].largest >= 4 * (rank.tokens - 1) * rank.vocabulary
    assert traces["actor_train"].peak > 2 * plan.stages[0].phases["backward"].tensors


def test_a_delta_net_saves_less_with_more_ranks(config_for):
    saved = {cp: trace_first_mixer(config_for("27B", *layout(cp=cp), layers=1), [131_072]).saved for cp in (1, 2, 4, 8)}
    assert saved[1] / saved[2] >= 1.9
    assert saved[1] / saved[4] >= 3.7
    assert saved[1] / saved[8] >= 7


def test_a_delta_net_exchanges_the_same_bytes_for_any_batch(config_for):
    config = config_for("27B", *layout(cp=8), layers=1)
    exchanged = {trace_first_mixer(config, lengths).exchanged for lengths in ([2048], [1 << 20], [777] * 300)}
    assert len(exchanged) == 1
    assert exchanged.pop() > 0


def test_the_3b_retnets_launcher_fits_one_card(tmp_path):
    config = parse_config(launcher_flags("run-retnet-3B.sh", tmp_path), "plan")
    assert ParameterCounts(config.architecture).total == pytest.approx(2_523_302_400 + 151_936 * 2560, rel=1e-4)
    assert (config.world_size, make_plan(config).fits) == (1, True)
