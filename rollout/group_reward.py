"""A reward that compares the samples of a group: of the right answers, the shortest scores best.

--group-rm --custom-rm-path rollout.group_reward.reward --custom-config-path rollout/tool_use.yaml
"""

import asyncio
from argparse import Namespace
from typing import Any

from slime.rollout.rm_hub import grade_answer_verl
from slime.utils.types import Sample


async def reward(args: Namespace, samples: list[Sample], **kwargs: Any) -> list[float]:
    """A wrong boxed answer scores 0. Right ones score from 1, the shortest, to 1 - `length_penalty`, the longest."""
    # Grading may take seconds, and every request of the rollout shares this event loop.
    gradings = (asyncio.to_thread(grade_answer_verl, sample.response, sample.label) for sample in samples)
    correct = await asyncio.gather(*gradings)
    lengths = [sample.effective_response_length for sample in samples]
    right_lengths = [length for length, is_right in zip(lengths, correct, strict=True) if is_right]
    shortest = min(right_lengths, default=0)
    spread = max(max(right_lengths, default=0) - shortest, 1)
    return [
        1.0 - args.length_penalty * (length - shortest) / spread if is_right else 0.0
        for length, is_right in zip(lengths, correct, strict=True)
    ]
