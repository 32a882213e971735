"""A GSM8K reward with partial credit, so that a small model gets a learning signal before it solves anything.

--input-key question --label-key answer --apply-chat-template
--custom-rm-path rollout.gsm8k.reward --custom-config-path rollout/gsm8k.yaml
--reward-key score --eval-reward-key correct
"""

import re
from argparse import Namespace
from decimal import Decimal
from typing import Any

from slime.utils.types import Sample

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")


async def reward(args: Namespace, sample: Sample, **kwargs: Any) -> dict[str, float]:
    """`correct` is 1 if the response's last number is the answer. A wrong response earns part of `score` by
    coming close and by finishing within the length limit."""
    truth = last_number(str(sample.label).rpartition("####")[2])
    if truth is None:
        raise ValueError(f"the label {sample.label!r} has no number; is --label-key right?")
    answer = last_number(sample.response)
    if answer == truth:
        return {"score": 1.0, "correct": 1.0}
    closeness = 0.0 if answer is None else float(1 - abs(answer - truth) / (abs(answer) + abs(truth)))
    finished = sample.status is Sample.Status.COMPLETED
    score = getattr(args, "closeness_credit", 0.3) * closeness + getattr(args, "finish_credit", 0.1) * finished
    return {"score": score, "correct": 0.0}


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
