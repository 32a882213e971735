"""The experts that the engine chose in a session's calls, for routing replay.

Each call repeats the history, so it asks for and keeps only the rows past what it shares with an earlier call. A token
thereby also keeps the experts that it was sampled with.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from slimecp.routed_experts import RoutingShape, id_type, with_reply


@dataclass(frozen=True, eq=False, slots=True)
class CallExperts:
    """The first `start` rows are those of `earlier`."""

    shape: RoutingShape
    earlier: "CallExperts | None" = field(repr=False)
    start: int
    own_rows: NDArray[Any]

    @classmethod
    def inherited(cls, earlier: "CallExperts | None", shared_tokens: int, shape: RoutingShape) -> Self:
        start = min(shared_tokens, earlier.stop) if earlier else 0
        return cls(shape, earlier, start, np.empty((0, shape.layers, shape.top_k), id_type(shape.experts)))

    @property
    def stop(self) -> int:
        return self.start + len(self.own_rows)

    @property
    def request_fields(self) -> dict[str, Any]:
        return {"return_routed_experts": True, "routed_experts_start_len": self.start}

    def with_reply(self, token_count: int, meta_info: Mapping[str, Any]) -> "CallExperts":
        """`token_count` covers the prompt and the output."""
        if meta_info.get("routed_experts") is None:
            return self
        return replace(self, own_rows=with_reply(self.own_rows, meta_info, token_count - 1 - self.start, self.shape))

    def rows(self) -> NDArray[Any]:
        parts, stop = [], self.stop
        call: CallExperts | None = self
        while call:
            parts.append(call.own_rows[: max(0, stop - call.start)])
            stop, call = min(stop, call.start), call.earlier
        return np.concatenate(parts[::-1])
