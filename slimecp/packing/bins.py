"""Bin packing and number partitioning. A bin is a list of positions in the given sizes. All are O(n log n)."""

import heapq
from collections.abc import Iterable, Sequence

Bin = list[int]


def first_fit(sizes: Sequence[int], capacity: int) -> list[Bin]:
    """Puts each item into the first bin with room. An item above the capacity gets a bin to itself."""
    leaves = 1 << len(sizes).bit_length()
    room = [capacity] * (2 * leaves)  # a binary tree: each node holds the most room in any bin below it
    bins: list[Bin] = []
    for item, size in enumerate(sizes):
        needed = min(size, capacity)
        node = 1
        while node < leaves:
            node = 2 * node if room[2 * node] >= needed else 2 * node + 1
        if node - leaves == len(bins):
            bins.append([])
        bins[node - leaves].append(item)
        room[node] -= needed
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return bins


def split_bins(bins: Sequence[Bin], sizes: Sequence[int], count: int) -> list[Bin]:
    """Halves the largest bins until there are `count`, or until each holds one item."""
    bins = list(bins)
    largest = [(-total(members, sizes), number) for number, members in enumerate(bins) if len(members) > 1]
    heapq.heapify(largest)
    while largest and len(bins) < count:
        _, number = heapq.heappop(largest)
        bins[number], second = spread_evenly(bins[number], sizes, 2)
        bins.append(second)
        for half in (number, len(bins) - 1):
            if len(bins[half]) > 1:
                heapq.heappush(largest, (-total(bins[half], sizes), half))
    return bins


def spread_evenly(items: Iterable[int], sizes: Sequence[int], count: int) -> list[Bin]:
    """`count` bins of similar totals: the largest item left goes to the lightest bin."""
    bins: list[Bin] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for item in sorted(items, key=lambda item: -sizes[item]):
        load, number = lightest[0]
        bins[number].append(item)
        heapq.heapreplace(lightest, (load + sizes[item], number))
    return [sorted(members) for members in bins]


def partition_equal_counts(sizes: Sequence[int], parts: int) -> list[Bin]:
    """Karmarkar-Karp differencing into `parts` bins of similar totals, whose item counts differ by at most one."""
    order = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    # A partial solution is its bins with their totals, heaviest first. The two most uneven ones cancel each other.
    pending: list[tuple[int, int, list[tuple[int, Bin]]]] = []
    for start in range(0, max(1, len(order)), parts):
        row = [(sizes[item], [item]) for item in order[start : start + parts]]
        row += [(0, []) for _ in range(parts - len(row))]
        heapq.heappush(pending, (row[-1][0] - row[0][0], start, row))
    while len(pending) > 1:
        (_, start, first), (_, _, second) = heapq.heappop(pending), heapq.heappop(pending)
        pairs = zip(first, reversed(second), strict=True)
        row = [(load + other_load, _join(members, others)) for (load, members), (other_load, others) in pairs]
        row.sort(key=lambda entry: -entry[0])
        heapq.heappush(pending, (row[-1][0] - row[0][0], start, row))
    return [sorted(members) for _, members in pending[0][2]]


def total(members: Iterable[int], sizes: Sequence[int]) -> int:
    return sum(sizes[item] for item in members)


def _join(first: Bin, second: Bin) -> Bin:
    shorter, longer = sorted((first, second), key=len)
    longer += shorter  # in place, or a long chain of joins would be quadratic
    return longer
