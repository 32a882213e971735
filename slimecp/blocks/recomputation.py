"""Which layers backward recomputes, and what their forward pass keeps for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slimecp.blocks.layer import Layer
from slimecp.blocks.share import Share
from slimecp.blocks.spec import Exchange, Keepable


@dataclass(frozen=True)
class Run:
    """Consecutive layers. Of a recomputed run, only the input and the kept results wait for backward."""

    kept: tuple[frozenset[str], ...]  # by layer
    recomputed: bool


def plain_runs(layers: int, method: str | None, count: int | None) -> tuple[Run, ...]:
    """As --recompute-method and --recompute-num-layers ask, with nothing kept."""
    nothing, count = (frozenset[str](),), count or 0
    if method == "uniform":
        return tuple(Run(nothing * min(count, layers - start), True) for start in range(0, layers, count))
    return tuple(Run(nothing, position < count) for position in range(layers))


def by_run[Item](runs: Sequence[Run], items: Sequence[Item]) -> Iterator[tuple[Run, Sequence[Item]]]:
    """Each run, with its part of a list that has an item for each layer."""
    start = 0
    for run in runs:
        yield run, items[start : start + len(run.kept)]
        start += len(run.kept)


class StageShare:
    """One rank's layers, at work on one micro-batch."""

    def __init__(self, layers: Sequence[Layer], share: Share) -> None:
        self.layers, self.share = layers, share
        distinct = {layer: (layer.memory(share), layer.keepable(share)) for layer in set(layers)}
        answers = [distinct[layer] for layer in layers]
        self.costs = [cost for cost, _ in answers]
        self._keepable = [keepable for _, keepable in answers]

    def kept_bytes(self, runs: Sequence[Run]) -> list[int]:
        """By layer."""
        return [sum(item.size for item in items) for items in self._kept(runs)]

    def saved_bytes(self, runs: Sequence[Run]) -> int:
        """All that waits between forward and backward."""
        inputs = (
            self.share.stream if run.recomputed else sum(cost.saved for cost in costs)
            for run, costs in by_run(runs, self.costs)
        )
        return sum(inputs) + sum(self.kept_bytes(runs))

    def keeping(self, runs: Sequence[Run], may_save: int, freely: bool) -> tuple[Run, ...]:
        """Adds to plain runs what fits: the `always` results, and if `freely` the rest, by FLOPs spared per byte.

        Later layers come first, since backward frees theirs first. With room left, they are not recomputed at all.
        """
        if freely and sum(cost.saved for cost in self.costs) <= may_save:
            return plain_runs(len(self.layers), None, None)
        room = may_save - self.saved_bytes(runs)
        recomputed = [
            position for run, part in by_run(runs, range(len(self.layers))) if run.recomputed for position in part
        ]
        offers = [(at, item) for at in reversed(recomputed) for item in self._keepable[at] if freely or item.always]
        offers.sort(
            key=lambda offer: (not offer[1].always, bool(offer[1].flops), -offer[1].flops / (offer[1].size or 1))
        )
        kept: list[list[Keepable]] = [[] for _ in self.layers]
        for position, item in offers:
            if item.size <= room:
                room -= item.size
                kept[position].append(item)
        chosen = []
        for run, part in reversed(list(by_run(runs, range(len(self.layers))))):
            rest = sum(self.costs[at].saved - sum(item.size for item in kept[at]) for at in part) - self.share.stream
            if freely and run.recomputed and rest <= room:
                room -= rest
                chosen.append(Run(run.kept, False))
            else:
                chosen.append(Run(tuple(frozenset(item.name for item in kept[at]) for at in part), run.recomputed))
        return tuple(reversed(chosen))

    def forgone(self, runs: Sequence[Run]) -> int:
        """How many of the results that are worth keeping always are computed again."""
        return sum(
            item.always and item.name not in names
            for run, offers in by_run(runs, self._keepable)
            if run.recomputed
            for names, items in zip(run.kept, offers, strict=True)
            for item in items
        )

    @property
    def forward_flops(self) -> float:
        return sum(self.share.flops(layer.token_flops, layer.pair_flops) for layer in self.layers)

    def repeated_flops(self, runs: Sequence[Run]) -> float:
        repeated = -sum(item.flops for items in self._kept(runs) for item in items)
        for run, layers in by_run(runs, self.layers):
            if run.recomputed:
                repeated += sum(self.share.flops(layer.token_flops, layer.pair_flops) for layer in layers)
                repeated -= self.share.flops(layers[-1].unread_flops)
        return repeated

    def repeated_exchanges(self, runs: Sequence[Run]) -> Iterator[Exchange]:
        for run, layers in by_run(runs, self.layers):
            spared = [*run.kept[:-1], run.kept[-1] | layers[-1].unread]
            for layer, names in zip(layers, spared, strict=True) if run.recomputed else ():
                yield from (each for each in layer.exchanges(self.share) if not (each.backward or each.serves in names))

    def _kept(self, runs: Sequence[Run]) -> Iterator[list[Keepable]]:
        for names, items in zip((names for run in runs for names in run.kept), self._keepable, strict=True):
            yield [item for item in items if item.name in names] if names else []
