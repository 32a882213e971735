"""Reads a sample's fields into numbers and arrays. Each function raises ValueError for what cannot be trained on.

A rollout can hold 10^8 tokens, and `array`, `bytearray` and `struct` read a list several times as fast as numpy does.
"""

import math
import struct
from array import array
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slimecp.sample import Sample, as_list

CORRECTIONS_NEED = "--use-tis and --use-rollout-logprobs need"


def token_ids(sample: Sample, vocab_size: int | None) -> NDArray[np.int32]:
    packed = array("I")
    try:
        packed.fromlist(as_list(sample.tokens))
    except (TypeError, OverflowError):
        raise ValueError(f"tokens must be a flat list of token ids, not {sample.tokens!r:.60}") from None
    if not 0 <= sample.response_length < len(packed):
        raise ValueError(
            f"tokens has {len(packed)} entries, but must hold a prompt and then "
            f"response_length={sample.response_length}"
        )
    tokens = np.frombuffer(packed, np.uint32)
    if vocab_size and (largest := tokens.max()) >= vocab_size:
        raise ValueError(f"token {largest} is outside the model's vocabulary of {vocab_size}")
    return tokens.view(np.int32)


def loss_mask(sample: Sample) -> NDArray[np.bool_]:
    if sample.loss_mask is not None:
        _check_length("loss_mask", sample.loss_mask, sample)
    if sample.remove_sample or sample.loss_mask is None:
        return np.full(sample.response_length, not sample.remove_sample)
    return zeros_and_ones(sample.loss_mask)


def zeros_and_ones(mask: Any) -> NDArray[np.bool_]:
    with suppress(TypeError, ValueError):
        values: list[Any] = as_list(mask) if isinstance(mask, Sized) else [None]
        try:
            packed = np.frombuffer(bytearray(values), np.uint8)
        except TypeError:  # such as 1.0
            packed = np.array([value if value in {0, 1} else 2 for value in values], np.uint8)
        if packed.max(initial=0) <= 1:
            return packed.view(np.bool_)
    raise ValueError("loss_mask must be a flat list that holds only 0 and 1")


def log_probs(sample: Sample, name: str, who_needs: str | None = None) -> NDArray[np.float32] | None:
    if (values := getattr(sample, name)) is None:
        if who_needs is None:
            return None
        if sample.remove_sample or not sample.effective_response_length:
            return np.zeros(sample.response_length, np.float32)
        raise ValueError(f"{name} is missing, which {who_needs}")
    _check_length(name, values, sample)
    with suppress(struct.error, OverflowError, TypeError):
        packed = np.frombuffer(struct.Struct(f"{sample.response_length}f").pack(*as_list(values)), np.float32)
        if (is_finite := np.isfinite(packed)).all():
            return packed
        # Some plugins give an observation's tokens -inf, which a product with the mask would turn into NaN.
        if is_finite[loss_mask(sample)].all():
            return np.where(is_finite, packed, np.float32(0))
    raise ValueError(f"{name} must be a flat list of numbers, but holds a value that is not a finite number")


def reward_number(reward: Any, key_flag: str, key: str | None) -> float:
    if isinstance(reward, Mapping):
        if key not in reward:
            raise ValueError(f"the reward has the keys {list(reward)}, but {key_flag} is {key!r}")
        reward = reward[key]
    return finite("the reward", reward)


def finite(name: str, value: Any) -> float:
    if not is_finite_number(value):
        raise ValueError(f"{name} is {value!r:.60}, not a finite number")
    return float(value)


def is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _check_length(name: str, values: Any, sample: Sample) -> None:
    if not isinstance(values, Sized):
        raise ValueError(f"{name} is {values!r:.60}, not a list")
    if len(values) != sample.response_length:
        raise ValueError(f"{name} has {len(values)} entries, but response_length is {sample.response_length}")
