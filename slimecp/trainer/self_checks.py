"""--ci-test and its companions, and --deterministic-mode. Every rank has the same report, so all fail alike."""

import math
from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError

import torch
import torch.distributed as dist

from slimecp.batch import TrainReport
from slimecp.config import Config
from slimecp.errors import JobError
from slimecp.trainer.ranks import from_all_ranks

_NO_KL = 1e-8
_NORM_TOLERANCE = 0.01
_GAP = "train/train_rollout_logprob_abs_diff"
_USUAL_RANGES = {"rollout/log_probs": (-1, 0), "rollout/entropy": (0, 1)}  # of a trained model on its own samples


def make_deterministic() -> None:
    """An operation without a deterministic kernel then raises. The attention kernels ask torch for this setting."""
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False


def check_report(config: Config, role: str, rollout_id: int, report: TrainReport) -> None:
    """Collective."""
    options = config.self_checks
    if options.ci_test and (failures := list(_failures(config, rollout_id, report))):
        raise JobError(f"--ci-test failed in rollout {rollout_id}: {'; '.join(failures)}")
    if options.ci_save_grad_norm or options.ci_load_grad_norm:
        # The files may be on rank 0's node alone.
        problem = next(_norm_problems(config, role, rollout_id, report), None) if dist.get_rank() == 0 else None
        if problem := from_all_ranks(problem)[0]:
            raise JobError(problem)


def _failures(config: Config, rollout_id: int, report: TrainReport) -> Iterator[str]:
    options, rollout, first_step = config.self_checks, report.rollout, report.steps[0]
    for name, (low, high) in _USUAL_RANGES.items():
        if name in rollout and not low < rollout[name] < high:
            yield f"{name} is {rollout[name]:.3g}, not between {low} and {high}"
    limit = options.ci_train_rollout_logprob_abs_diff_threshold
    if gaps := [step[_GAP] for step in report.steps if not step.get(_GAP, 0) <= limit]:
        yield f"{_GAP} is {gaps[0]:.3g}, above --ci-train-rollout-logprob-abs-diff-threshold {limit:g}"
    if options.ci_disable_kl_checker:
        return
    # Not where the two sides are meant to differ: the engine's log-probs as the old ones, or its choice of experts.
    zeros = {} if config.algorithm.use_rollout_logprobs else {"train/ppo_kl": first_step.get("train/ppo_kl", 0)}
    if rollout_id == 0 and not config.routing.use_rollout_routing_replay:
        zeros["train/kl_loss"] = first_step.get("train/kl_loss", 0)
        if {"rollout/log_probs", "rollout/ref_log_probs"} <= rollout.keys():
            difference = rollout["rollout/log_probs"] - rollout["rollout/ref_log_probs"]
            zeros["the difference of rollout/log_probs and rollout/ref_log_probs"] = abs(difference)
    for name, value in zeros.items():
        if not value < _NO_KL:
            yield f"{name} is {value:.3g} before the first update, not 0 (--ci-disable-kl-checker allows it)"


def _norm_problems(config: Config, role: str, rollout_id: int, report: TrainReport) -> Iterator[str]:
    options = config.self_checks
    for step_id, step in enumerate(report.steps):
        norm, fields = step["train/grad_norm"], {"role": role, "rollout_id": rollout_id, "step_id": step_id}
        if options.ci_load_grad_norm:
            path = _filled(options.ci_load_grad_norm, fields)
            try:
                saved = float(torch.load(path, map_location="cpu", weights_only=True))
            except (OSError, EOFError, RuntimeError, TypeError, ValueError, UnpicklingError) as error:
                yield f"--ci-load-grad-norm: cannot read a number from {path}: {error}"
                return
            if not math.isclose(norm, saved, rel_tol=_NORM_TOLERANCE, abs_tol=_NORM_TOLERANCE):
                yield f"--ci-load-grad-norm: the gradient norm is {norm:.6g}, and {path} holds {saved:.6g}"
        if options.ci_save_grad_norm:
            path = _filled(options.ci_save_grad_norm, fields)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                torch.save(norm, path)
            except (OSError, RuntimeError) as error:
                yield f"--ci-save-grad-norm: cannot write {path}: {error}"


def _filled(template: str, fields: dict[str, object]) -> Path:
    for name, value in fields.items():
        template = template.replace(f"{{{name}}}", str(value))
    return Path(template)
