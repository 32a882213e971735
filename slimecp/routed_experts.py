"""The experts that an engine chose for a sample: [tokens - 1, layers, top-k], since it never reads the last token.

They are kept at a byte or two an id. As Python lists, a 128K-token sample of a 40-layer model would take over 300 MB.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from slimecp.blocks import Architecture, Moe


@dataclass(frozen=True)
class RoutingShape:
    layers: int
    top_k: int
    experts: int
    expert_layers: tuple[int, ...] = ()  # where they are known. The other layers' ids are zero

    @classmethod
    def of(cls, model: Architecture) -> Self:
        moe = model.find(Moe)
        assert moe is not None
        with_experts = (index for index, layer in enumerate(model.stack) if layer.find(Moe))
        return cls(model.layers, moe.shape.top_k, moe.shape.experts, tuple(with_experts))

    @classmethod
    def of_args(cls, args: Any) -> Self:
        if isinstance(args, cls):
            return args
        # The model's sizes have no defaults to fill in, and a plugin may pass None.
        sizes = [getattr(args, name, None) for name in ("num_layers", "moe_router_topk")]
        if None in sizes:
            raise ValueError("reading routed_experts takes `args`, for its num_layers and moe_router_topk")
        return cls(args.num_layers, args.moe_router_topk, getattr(args, "num_experts", None) or 2**15)


class Routed(Protocol):
    """What is read of a `Sample`, which itself imports this module."""

    tokens: list[int]
    response_length: int
    loss_mask: list[int] | None
    remove_sample: bool
    rollout_routed_experts: Any


def id_type(experts: int) -> type[np.uint8] | type[np.int16]:
    return np.uint8 if experts <= 256 else np.int16


def with_reply(held: Any, meta_info: Mapping[str, Any], rows: int, shape: RoutingShape) -> Any:
    """All `rows`: those `held` before the reply's `routed_experts_start_len`, which SGLang does not echo, and its."""
    start, layers, top_k = meta_info.get("routed_experts_start_len") or 0, shape.layers, shape.top_k
    ids = np.frombuffer(base64.b64decode(meta_info["routed_experts"]), np.int32)
    fits = len(ids) == (rows - start) * layers * top_k
    aborted = (meta_info.get("finish_reason") or {}).get("type") == "abort"
    if aborted and not (fits and meta_info.get("completion_tokens")):
        return held  # it may not have read its whole prompt. The request that goes on covers these rows
    if not fits:
        raise ValueError(
            f"routed_experts has {len(ids)} ids, but tokens {start} to {rows} need {rows - start} x {layers} layers "
            f"x {top_k} experts"
        )
    if start > (held_rows := 0 if held is None else len(held)):
        raise ValueError(f"routed_experts_start_len is {start}, but the sample has only {held_rows} rows")
    _check_ids("routed_experts", ids, shape)
    new = ids.astype(id_type(shape.experts)).reshape(-1, layers, top_k)
    return np.concatenate([np.asarray(held[:start]).astype(new.dtype, copy=False), new]) if start else new


def rows_that_matter(tokens: int, response_length: int, loss_mask: Any) -> int:
    """How many tokens come before the last one that is trained on. No later one's experts can change the loss."""
    trained = np.flatnonzero(np.ones(response_length) if loss_mask is None else loss_mask)
    return tokens - response_length + int(trained[-1]) if len(trained) else 0


def checked_rows(sample: Routed, shape: RoutingShape) -> NDArray[Any]:
    """Raises ValueError unless the sample has the rows that matter. Tool output at its very end has none."""
    given, tokens = sample.rollout_routed_experts, len(sample.tokens)
    needed = 0 if sample.remove_sample else rows_that_matter(tokens, sample.response_length, sample.loss_mask)
    name, wanted = "rollout_routed_experts", [tokens - 1, shape.layers, shape.top_k]
    try:
        rows = np.asarray([] if given is None else given)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be an array of shape {wanted}") from None
    if not rows.size:
        if needed:
            raise ValueError(
                f"{name} is missing, which --use-rollout-routing-replay needs. A request must carry "
                "return_routed_experts, and an engine of your own needs --enable-return-routed-experts"
            )
        return np.empty((0, *wanted[1:]), np.uint8)
    if list(rows.shape[1:]) != wanted[1:] or not needed <= len(rows) < tokens:
        raise ValueError(f"{name} has the shape {list(rows.shape)}, not {wanted} (tokens - 1, layers, top-k)")
    _check_ids(name, rows, shape)
    largest = rows.max(axis=0).max(axis=1)
    if shape.top_k > 1 and (empty := [layer for layer in shape.expert_layers if not largest[layer]]):
        raise ValueError(f"{name} is all zero in the layers {empty}: the engine's MoE kernel reports no choice")
    return rows


def _check_ids(name: str, ids: NDArray[Any], shape: RoutingShape) -> None:
    if ids.dtype.kind not in "iu" or ids.min(initial=0) < 0 or ids.max(initial=0) >= shape.experts:
        raise ValueError(f"{name} must hold whole numbers from 0 to {shape.experts - 1}")
