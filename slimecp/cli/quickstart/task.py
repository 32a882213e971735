"""The task: given five different digits, as in `73920=`, answer with the first."""

import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path

HELD_OUT_PROMPTS = 200


def split_prompts() -> tuple[list[str], list[str]]:
    """Training and held-out prompts, which have none in common."""
    prompts = ["".join(digits) + "=" for digits in itertools.permutations("0123456789", 5)]
    random.Random(0).shuffle(prompts)
    return prompts[HELD_OUT_PROMPTS:], prompts[:HELD_OUT_PROMPTS]


def write_prompts(path: Path, prompts: Sequence[str]) -> None:
    path.write_text("".join(json.dumps({"prompt": prompt, "label": prompt[0]}) + "\n" for prompt in prompts))
