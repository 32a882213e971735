"""Jobs log the metrics that the manual lists, and no others."""

import json
import re
from pathlib import Path

from harness.jobs import write_rows
from harness.local_job import run_locally
from harness.scripted_engine import Reply
from tests.manual.pages import ROOT

USUAL = """
    --device cpu --actor-num-gpus-per-node 1 --prompt-data prompts.jsonl --label-key label --rm-type math
    --num-rollout 1 --rollout-batch-size 2 --n-samples-per-prompt 2 --num-steps-per-rollout 1
    --rollout-max-response-len 16
"""
# A model's family, and the flags beyond the usual ones. The first job must log all that is logged "Always".
JOBS = [
    ("llama", ""),
    (
        "llama",
        """--custom-generate-function-path hooks.converse --reward-key score --log-reward-category kind
        --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
        --prompt-data odd.jsonl --max-failed-group-share 0.9 --skip-solved-after 1 --rollout-batch-size 4
        --log-passrate --log-multi-turn --log-correct-samples --use-tis --use-opsm --use-kl-loss --use-rollout-entropy
        --eval-prompt-data odd odd.jsonl --eval-interval 1 --n-samples-per-eval-prompt 2 --save run""",
    ),
    ("llama", "--advantage-estimator ppo --colocate --num-rollout 2"),
    ("llama", "--fully-async --use-opd --opd-type megatron --opd-teacher-load {model}"),
    ("llama", "--debug-train-only --loss-type sft_loss --n-samples-per-prompt 1 --val-size 2 --eval-interval 1"),
    ("qwen3_5_moe", "--use-rollout-routing-replay --mtp-num-layers 1 --enable-mtp-training"),
]
# Metrics that none of these jobs can give, as the manual spells them, and the test of a job that does.
ELSEWHERE = {
    **{
        f"perf/{role}tower_{way}": "tests/trainer/test_images.py"
        for role in ("", "critic_")
        for way in ("forwards", "backwards")
    },
    "eval/weight_version": "tests/recovery/test_evaluations.py",
    "eval/rollouts_trained": "tests/recovery/test_evaluations.py",
    "health/engine_restarts": "tests/end_to_end/test_quickstart.py",
    "health/router_restarts": "tests/end_to_end/test_quickstart.py",
}
HOOKS = """
from slime.rollout.sglang_rollout import generate
from slime.utils.types import Sample

async def converse(args, sample, sampling_params):
    if sample.prompt == "fails":
        raise ValueError("on purpose")
    if sample.prompt == "aborts":
        sample.status = Sample.Status.ABORTED
        return sample
    if sample.prompt == "even":  # like the two above, it ends before any that waits for the engine
        sample.tokens, sample.status = [1], Sample.Status.COMPLETED
        sample.append_response_tokens(args, tokens=[2], log_probs=[-1.0])
    else:
        await generate(args, sample, sampling_params)
    sample.non_generation_time, sample.metadata["round_number"] = 0.5, 1
    sample.reward = {"score": 0 if sample.prompt == "even" else sample.index % 2, "kind": "wrong"}
    return sample
"""
_DRAFTS = {"spec_verify_ct": 2, "spec_num_correct_drafts": 1, "spec_num_proposed_drafts": 4}
_NOT_METRICS = {"format_version", "time", "rollout/step", "train/step", "eval/step"}


def documented():
    """When each metric is logged, by its name in the page's tables."""
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    return {name: when for names, when in rows for each in re.findall("`(.*?)`", names) for name in _expanded(each)}


def _expanded(name):
    if not (braces := re.search(r"\{(.*?)\}", name)):
        return [name]
    return [each for part in braces[1].split(",") for each in _expanded(name.replace(braces[0], part, 1))]


def as_documented(metric, names):
    patterns = {name: re.sub(r"<\w+>", r"[\\w.]+", re.escape(name)) for name in names if metric not in names}
    return next((name for name, pattern in patterns.items() if re.fullmatch(pattern, metric)), metric)


def logged_by(model, flags):
    Path("logged.jsonl").unlink(missing_ok=True)
    flags = f"--hf-checkpoint {model} --metrics-file logged.jsonl {USUAL} {flags.replace('{model}', str(model))}"
    run_locally(flags, script=lambda prompt, request: Reply("an answer", meta_info=_DRAFTS))
    records = map(json.loads, Path("logged.jsonl").read_text().splitlines())
    return {name for record in records if "event" not in record for name in record} - _NOT_METRICS


def test_jobs_log_every_metric_of_the_manual_and_no_other(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hooks.py").write_text(HOOKS)
    write_rows(tmp_path / "prompts.jsonl", [{"input": f"prompt {row}", "label": "1"} for row in range(4)])
    write_rows(tmp_path / "odd.jsonl", [{"input": text, "label": "1"} for text in ("fails", "aborts", "even", "fine")])
    names = documented()
    jobs = [
        {as_documented(each, names) for each in logged_by(checkpoint(family, mtp="--mtp" in flags), flags)}
        for family, flags in JOBS
    ]
    logged = set().union(*jobs)
    assert not (
        faults := [f"not in docs/metrics.md: {name}" for name in sorted(logged - names.keys())]
        + [f"logged by no job: {name}" for name in sorted(names.keys() - logged - ELSEWHERE.keys())]
        + [f"not logged always: {name}" for name, when in names.items() if when == "Always" and name not in jobs[0]]
    ), "\n".join(faults)


def test_the_other_metrics_are_documented_and_asserted_where_the_list_says():
    assert ELSEWHERE.keys() <= documented().keys()
    for name, test in ELSEWHERE.items():
        assert re.search(re.sub(r"<\w+>", r"\\S+", re.escape(name)), (ROOT / test).read_text()), f"{name} in {test}"
