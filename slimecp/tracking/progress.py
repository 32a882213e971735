"""Turns what happens in each rollout into metrics, one readable line, and warnings."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from slimecp.batch import Shares, TrainReport, TrainSequence
from slimecp.config import Config
from slimecp.episodes import by_episode, episode_values
from slimecp.planner.flops import causal_pairs, forward_flops, training_flops
from slimecp.sample import Sample
from slimecp.tracking.correct_samples import correct_sample_metrics
from slimecp.tracking.events_file import append_event
from slimecp.tracking.samples_file import DroppedGroup, append_samples
from slimecp.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

_GAP = "train/train_rollout_logprob_abs_diff"
_STALE_GAP_ALLOWANCE = 0.1  # samples from older weights differ from the trainer for a good reason
_GAP_ALLOWANCE_PER_VERSION = 0.25  # of a stream
_PASSES_PER_PHASE = {"actor_train": 3, "log_probs": 1, "ref_log_probs": 1}  # backward counts as two


class Progress:
    def __init__(self, config: Config, tracker: Tracker, asynchronous: bool) -> None:
        self._config, self._tracker = config, tracker
        self._samples_may_be_stale = asynchronous or config.rollout.partial_rollout
        self._has_trained = False
        self._staleness: int | None = None  # of this rollout's oldest token, where that is measured
        self.restart_counts: Callable[[], Mapping[str, int]] = dict
        self.start(0)

    def start(self, rollout_id: int) -> None:
        self._rollout_id, self._started = rollout_id, time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self._sequences: Sequence[TrainSequence] = ()
        self._summary: list[str] = []

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - started

    def generated(
        self,
        samples: Sequence[Sample],
        sequences: Sequence[TrainSequence],
        metrics: Mapping[str, Any],
        dropped_groups: Sequence[DroppedGroup] = (),
    ) -> None:
        self._sequences = sequences
        self._staleness = metrics.get("rollout/fully_async/max_staleness")
        reward = fmean(episode_values(sequences, [sequence.raw_reward for sequence in sequences]))
        length = fmean(sequence.response_length for sequence in sequences)
        means = {
            "rollout/raw_reward": reward,
            "rollout/rewards": fmean(episode_values(sequences, [sequence.reward for sequence in sequences])),
            "rollout/response_lengths": length,
            "rollout/total_lengths": fmean(len(sequence.tokens) for sequence in sequences),
            "rollout/truncated": fmean(any(each.truncated for each in episode) for episode in by_episode(sequences)),
        }
        if self._config.tracking.log_correct_samples:
            means |= correct_sample_metrics(sequences, self._config.rollout.rollout_max_response_len)
        self._log_rollout({**metrics, **means})
        self._warn_about_missing_log_probs(sequences)
        append_samples(self._config, self._rollout_id, samples, sequences=sequences, dropped=dropped_groups)
        if self._config.algorithm.loss_type != "sft_loss":
            self._summary.append(f"reward {reward:.3f}")
        self._summary.append(f"response {length:,.0f} tokens")
        if dropped := sum(count for name, count in metrics.items() if name.startswith("rollout/dynamic_filter/drop_")):
            self._summary.append(f"{dropped} groups dropped")
        if self._staleness is not None:
            self._summary.append(f"staleness {self._staleness}")

    def critic_trained(self, report: TrainReport) -> None:
        applied = self._log_steps(report, "train/critic-skipped", "The critic's step")
        self._log_rollout(report.rollout)
        if applied:
            self._summary.append(f"value loss {fmean(each['train/critic-value_loss'] for each in applied):.4f}")

    def packed(self, shares: Shares) -> None:
        batches = (batch for steps in shares for step in steps for batch in step.micro_batches)
        self._sequences = [sequence for batch in batches for sequence in batch.sequences]

    def trained(self, report: TrainReport) -> None:
        applied = self._log_steps(report, "train/skipped", "Step")
        self._log_rollout(report.rollout | self._throughput(report))
        if applied:
            loss, norm = (fmean(metrics[name] for metrics in applied) for name in ("train/loss", "train/grad_norm"))
            if len(applied) > 1:
                self._summary.append(f"mean of {len(applied)} steps")
            self._summary += [f"loss {loss:.4f}", f"grad norm {norm:.3g}"]
        if (gap := report.steps[0].get(_GAP)) is not None:
            self._summary.append(f"log-prob gap {gap:.1e}")
            self._warn_about_gap(gap)
        self._has_trained = True

    def finish(self) -> None:
        total = time.perf_counter() - self._started
        waiting = total - self._seconds["train"]
        seconds = self._seconds | {"step": total, "train_wait": waiting}
        self._log_rollout(
            {f"perf/{name}_time": value for name, value in seconds.items()} | {"perf/wait_time_ratio": waiting / total}
        )
        self._log_restarts(self._rollout_id)
        summary = " | ".join([*self._summary, f"{total:.1f} s"])
        logger.info("rollout %d/%d | %s", self._rollout_id + 1, self._config.rollout.num_rollout, summary)

    def evaluated(self, rollout_id: int, metrics: Mapping[str, Any]) -> None:
        seconds = {"perf/eval_time": self._seconds.pop("eval")} if "eval" in self._seconds else {}
        if not metrics:
            return
        self._tracker.log({**metrics, **seconds, "eval/step": rollout_id})
        names = [f"eval/{dataset.name}" for dataset in self._config.eval.datasets] + ["eval/val_loss"]
        line = " | ".join(f"{name} {metrics[name]:.3f}" for name in names if name in metrics) or "evaluated"
        if "eval/weight_version" in metrics:
            line += (
                f" | weight version {metrics['eval/weight_version']}, after {metrics['eval/rollouts_trained']} rollouts"
            )
        logger.info(line)

    def launched(self, first_rollout_id: int, resumes: bool, changes: Sequence[str]) -> None:
        append_event(self._config, "resume" if resumes else "start", first_rollout_id, changes)

    def restarted(self, first_rollout_id: int, cause: str) -> None:
        append_event(self._config, "restart", first_rollout_id, cause.splitlines()[:1])
        if first_rollout_id:  # a record of rollout 0 would make an evaluation before training pass for one after it
            self._log_restarts(min(first_rollout_id, self._config.rollout.num_rollout - 1))

    def _log_steps(self, report: TrainReport, skipped: str, subject: str) -> list[dict[str, float]]:
        """Returns those that were applied."""
        first_step = self._rollout_id * self._config.rollout.num_steps_per_rollout
        for step, metrics in enumerate(report.steps, first_step):
            self._tracker.log({**metrics, "train/step": step})
            if metrics[skipped]:
                logger.warning("%s %d was skipped: its loss or gradient is not finite", subject, step)
        return [metrics for metrics in report.steps if not metrics[skipped]]

    def _log_restarts(self, rollout_id: int) -> None:
        if counts := {f"health/{name}_restarts": count for name, count in self.restart_counts().items()}:
            self._tracker.log({**counts, "rollout/step": rollout_id})

    def _log_rollout(self, metrics: Mapping[str, Any]) -> None:
        self._tracker.log({**metrics, "rollout/step": self._rollout_id})

    def _throughput(self, report: TrainReport) -> dict[str, float]:
        """Model FLOPs per GPU, by formula; recomputation is not counted, and a shared token only once."""
        shape = self._config.architecture
        flops = sum(forward_flops(shape, len(each.tokens), int(each.loss_mask.sum())) for each in self._sequences)
        shared = [sequence.shared_prefix for sequence in self._sequences]
        computed = flops - sum(forward_flops(shape, length, 0) for length in shared)
        metrics = {
            f"perf/{phase}_tflops": passes * computed / 1e12 / self._config.world_size / seconds
            for phase, passes in _PASSES_PER_PHASE.items()
            if (seconds := report.rollout.get(f"perf/{phase}_time"))
        }
        if self._config.lora.lora_rank:
            pairs = sum(causal_pairs(len(each.tokens)) - causal_pairs(each.shared_prefix) for each in self._sequences)
            needed = training_flops(computed - shape.pair_flops * pairs, shape.pair_flops * pairs, frozen=True)
            metrics["perf/actor_train_tflops"] *= needed / (3 * computed)
        if peak := report.rollout.get("perf/peak_tflops"):
            metrics["perf/actor_train_mfu"] = metrics["perf/actor_train_tflops"] / peak
        tokens = sum(len(sequence.tokens) for sequence in self._sequences)
        if tokens:
            metrics |= {"perf/shared_token_share": sum(shared) / tokens, "perf/shared_flop_share": 1 - computed / flops}
        return metrics | {"perf/actor_train_tok_per_s": tokens / report.rollout["perf/actor_train_time"]}

    def _warn_about_missing_log_probs(self, sequences: Sequence[TrainSequence]) -> None:
        missing = sum(each.rollout_log_probs is None and bool(each.loss_mask.any()) for each in sequences)
        if missing and self._config.algorithm.correct_mismatch and not self._has_trained:
            logger.warning(
                "%d samples have no rollout_log_probs, so the loss cannot correct for the older or rounded weights "
                "that they come from. Have the generator fill them in",
                missing,
            )

    def _stale_gap_allowance(self) -> float:
        if self._staleness is None:
            return _STALE_GAP_ALLOWANCE
        trains_between_syncs = self._config.cluster.update_weights_interval > 1
        return _GAP_ALLOWANCE_PER_VERSION * (self._staleness + trains_between_syncs)

    def _warn_about_gap(self, gap: float) -> None:
        limit = self._config.tracking.logprob_gap_warning
        if self._samples_may_be_stale and self._has_trained and "logprob_gap_warning" not in self._config.given:
            limit += self._stale_gap_allowance()
        if not gap <= limit:
            logger.warning(
                "THE TRAINER AND THE ENGINES DISAGREE: %s is %.3g, above --logprob-gap-warning %g. "
                "Training may diverge. Likely causes: a plugin that re-tokenises text or misaligns "
                "rollout_log_probs, a temperature other than --rollout-temperature, or engines with other weights",
                *(_GAP, gap, limit),
            )
