import itertools
import statistics

import pytest

from slimecp.generation import metrics
from slimecp.sample import Sample, SpecInfo


def test_pass_rates_equal_the_mean_over_all_subsets():
    groups = [[1, 0, 0, 0.5, 1, 0], [0] * 6, [0, 0, 1.0, 0, 0, -1]]
    expected = {
        f"pass@{k}": statistics.fmean(1 in draw for group in groups for draw in itertools.combinations(group, k))
        for k in (1, 2, 4)
    }
    assert metrics.pass_rates(groups, 6) == pytest.approx(expected)


def test_sample_metrics_count_unmasked_tokens_and_repetition():
    samples = [
        Sample(response_length=4, loss_mask=[1, 0, 0, 1], response="again " * 2000, spec_info=SpecInfo(1, 2, 1, 3)),
        Sample(response_length=10, status=Sample.Status.TRUNCATED, response="again " * 100),
    ]
    report = metrics.sample_metrics(samples)
    assert [report[f"response_len/{name}"] for name in ("min", "median", "mean", "max")] == [2, 6, 6, 10]
    assert (report["truncated_ratio"], report["repetition_frac"], report["spec_accept_rate"]) == (0.5, 0.5, 0.5)
    assert metrics.speed_metrics(samples, seconds=2, gpus=2) == {
        "rollout_time": 2,
        "tokens_per_gpu_per_sec": 3.5,
        "effective_tokens_per_gpu_per_sec": 3,
        "longest_sample_tokens_per_sec": 5,
        "longest_effective_sample_tokens_per_sec": 5,
    }


def test_zero_std_names_tell_integers_from_floats():
    counts = metrics.zero_std_counts([[0, 0], [0.0, 0.0], [0.26, 0.26], [0, 1], [0, 0]])
    assert counts == {"zero_std/count_0": 2, "zero_std/count_0.0": 1, "zero_std/count_0.3": 1}
