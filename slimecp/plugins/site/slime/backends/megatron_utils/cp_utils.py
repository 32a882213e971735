"""Hooks get whole responses at every CP size, so there is nothing to gather or slice."""

from typing import Any

from slimecp.plugins.library.losses import get_sum_of_sample_mean

__all__ = ["all_gather_with_cp", "get_sum_of_sample_mean", "slice_log_prob_with_cp"]


def all_gather_with_cp(tensor: Any, total_length: int, response_length: int) -> Any:
    return tensor


def slice_log_prob_with_cp(log_prob: Any, total_length: int, response_length: int) -> Any:
    return log_prob
