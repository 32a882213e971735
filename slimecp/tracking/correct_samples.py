"""--log-correct-samples: the lengths and the confidence of the responses whose reward is 1."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from slimecp.batch import TrainSequence


def correct_sample_metrics(sequences: Sequence[TrainSequence], length_limit: int | None) -> dict[str, float]:
    correct = [sequence for sequence in sequences if sequence.raw_reward == 1]
    if not correct:
        return {}
    lengths = [sequence.response_length for sequence in correct]
    metrics = {"rollout/correct_response_lengths": fmean(lengths)}
    if length_limit:
        quarters = Counter(min(3, 4 * length // length_limit) for length in lengths)
        metrics |= {f"rollout/correct_length/p{25 * (n + 1)}": quarters[n] / len(correct) for n in range(4)}
    means = [
        float(each.rollout_log_probs[each.loss_mask].mean())
        for each in correct
        if each.rollout_log_probs is not None and each.loss_mask.any()
    ]
    if means:
        metrics["rollout/correct_entropy"] = -fmean(means)
    return metrics
