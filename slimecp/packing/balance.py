"""Orders the samples of a pack so that the context-parallel ranks get similar attention work.

A rank holds one block of the stream and its mirror image, which is even for one sample. With several, it matters where
the dear last tokens of the long ones fall. The layout then pairs the blocks by cost, which can only do better.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_EVEN_ENOUGH = 1.02
_MOVED = 8  # the longest samples are the ones worth moving
_PLACES = 16  # tried for each
_MOST_MOVES = 24


def balanced_order(lengths: Sequence[int], ranks: int, multiple: int = 1) -> list[int]:
    """Positions in `lengths`, never worse than the given order. `multiple` is that of the `SequenceLayout`."""
    sizes, order = np.array(lengths), np.arange(len(lengths))
    if ranks == 1 or len(lengths) < 2:
        return order.tolist()
    unit = np.lcm(multiple, 2)
    edges = np.arange(2 * ranks + 1) * (unit // 2 * -(-sizes.sum() // (unit * ranks)))

    def best(orders: NDArray[np.int64]) -> tuple[NDArray[np.int64], float]:
        imbalances = _imbalances(sizes[orders], edges)
        return orders[imbalances.argmin()], imbalances.min()

    if best(order[None])[1] <= _EVEN_ENOUGH:
        return order.tolist()
    falling = np.argsort(-sizes, kind="stable")
    order, imbalance = best(np.stack([order, falling, falling[::-1]]))
    places = np.unique(np.linspace(0, len(order) - 1, _PLACES).round().astype(int))
    for _ in range(_MOST_MOVES):
        if imbalance <= _EVEN_ENOUGH:
            break
        moved, lower = best(_moves(order, falling[:_MOVED], places))
        if lower >= imbalance:
            break
        order, imbalance = moved, lower
    return order.tolist()


def _moves(order: NDArray[np.int64], items: NDArray[np.int64], places: NDArray[np.int64]) -> NDArray[np.int64]:
    """[items x places, samples]: `order` with one of the items moved to one of the places."""
    origins, to, at = np.argsort(order)[items][:, None, None], places[:, None], np.arange(len(order))
    others = at - (at > to)
    return order[np.where(at == to, origins, others + (others >= origins))].reshape(-1, len(order))


def _imbalances(lengths: NDArray[np.int64], edges: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each row of sample lengths, the busiest rank's query-key pairs over the mean."""
    ends, squares = lengths.cumsum(1), np.square(lengths, dtype=np.float64)
    last = np.minimum((ends[:, None] <= edges[:, None]).sum(2), lengths.shape[1] - 1)  # the sample at each edge
    length, end, through = (np.take_along_axis(x, last, 1) for x in (lengths, ends, squares.cumsum(1)))
    blocks = np.diff(through - np.square(length) + np.square(length - np.maximum(end - edges, 0)))
    work = blocks + blocks[:, ::-1]
    return work.max(1) / work.mean(1)
