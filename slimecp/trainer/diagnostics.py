"""Optional records of what the trainer saw and did."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slimecp.config import Config
from slimecp.losses.responses import Response

_DUMP_FORMAT_VERSION = 1


def dump_responses(template: str, rollout_id: int, responses: Sequence[Response], group: dist.ProcessGroup) -> None:
    """The first of the data-parallel ranks in `group` writes all their samples, in a file of plain tensors."""
    samples: list[dict[str, Any]] = [
        {"index": response.sequence.index, "tokens": torch.tensor(response.sequence.tokens)}
        | {"reward": response.sequence.reward, "raw_reward": response.sequence.raw_reward}
        | {item.name: getattr(response, item.name) for item in fields(response) if item.name != "sequence"}
        for response in responses
    ]
    shares: list = [None] * group.size()
    dist.all_gather_object(shares, samples, group=group)
    if group.rank() == 0:
        path = Path(template.format(rollout_id=rollout_id, rank=0))
        path.parent.mkdir(parents=True, exist_ok=True)
        samples = sorted((sample for share in shares for sample in share), key=lambda sample: sample["index"])
        torch.save({"format_version": _DUMP_FORMAT_VERSION, "rollout_id": rollout_id, "samples": samples}, path)


def traced_rollouts(config: Config, first_rollout_id: int) -> range:
    if (first := config.debug.profile_step_start) is None:
        first = min(first_rollout_id + 1, config.rollout.num_rollout - 1)  # the job's first warms up
    return range(first, config.debug.profile_step_end or first + 1)


@contextmanager
def traced(folder: str, rollout_id: int) -> Iterator[None]:
    with torch.profiler.profile() as profiler:
        yield
    Path(folder).mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(f"{folder}/rollout{rollout_id}-rank{dist.get_rank()}.json.gz")
