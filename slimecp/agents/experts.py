"""The experts that the engine chose in a session's calls, for routing replay.

Each call repeats the history, so it asks for and keeps only the rows past what it shares with an earlier call. A token
thereby also keeps the experts that it was sampled with.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from slimecp.routed_experts import RoutingShape, id_type, with_reply


@dataclass(frozen=True, eq=False)
class CallExperts:
    """The first `start` rows are those of `earlier`."""

    shape: RoutingShape
    earlier: "CallExperts | None"
    start: int
    own_rows: NDArray[Any]
    tokens: NDArray[np.int32]  # those that have a row

    @classmethod
    def inherited(cls, prompt_ids: Sequence[int], calls: Iterable[Self], shape: RoutingShape) -> Self:
        """What earlier calls tell of a prompt. Its last token is left to the engine, which samples there."""
        prompt = np.array(prompt_ids[:-1], np.int32)
        shared = ((_common_length(call.tokens, prompt), call) for call in calls)
        start, earlier = max(shared, key=lambda pair: pair[0], default=(0, None))
        no_rows = np.empty((0, shape.layers, shape.top_k), id_type(shape.experts))
        return cls(shape, earlier, start, no_rows, prompt[:start])

    @property
    def request_fields(self) -> dict[str, Any]:
        return {"return_routed_experts": True, "routed_experts_start_len": self.start}

    def with_reply(self, token_ids: Sequence[int], meta_info: Mapping[str, Any]) -> "CallExperts":
        """`token_ids` are the prompt and the output."""
        if meta_info.get("routed_experts") is None:
            return self
        rows = with_reply(self.own_rows, meta_info, len(token_ids) - 1 - self.start, self.shape)
        tokens = np.array(token_ids[: self.start + len(rows)], np.int32)
        return CallExperts(self.shape, self.earlier, self.start, rows, tokens)

    def rows(self) -> NDArray[Any]:
        parts, stop = [], len(self.tokens)
        call: CallExperts | None = self
        while call:
            parts.append(call.own_rows[: max(0, stop - call.start)])
            stop, call = min(stop, call.start), call.earlier
        return np.concatenate(parts[::-1])


def _common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
