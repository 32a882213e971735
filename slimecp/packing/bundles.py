"""Ties the sequences that share a prefix into bundles, which packing then handles as it would single sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from slimecp.batch import TrainSequence
from slimecp.config import Config
from slimecp.config.sharing import may_share, worth_sharing
from slimecp.packing.bins import first_fit, spread_evenly, total
from slimecp.packing.prefixes import Prefix, Prefixes
from slimecp.planner.flops import forward_flops

# A sample or a branch holds a recurrent state in every layer, about as large as this many tokens' activations. Very
# short ones count as that long, but only so far as to keep a micro-batch to a few hundred of them.
_BRANCH_TOKENS = 64
_BRANCHES = 256


@dataclass(frozen=True)
class Bundle:
    items: tuple[int, ...]  # positions among the step's sequences
    tokens: int  # against the budget
    flops: int


class Bundler:
    """For the sequences of one step."""

    def __init__(self, sequences: Sequence[TrainSequence], config: Config, budget: int | None) -> None:
        self._sequences, self._config, self._budget = sequences, config, budget
        self._least_tokens = min(_BRANCH_TOKENS, (budget or 0) // _BRANCHES)
        self._lengths = [len(each.tokens) for each in sequences]
        self._flops = [forward_flops(config.architecture, len(each.tokens), each.response_length) for each in sequences]
        self._prefixes = Prefixes(sequences, config.parallel.share_prefixes == "on") if may_share(config) else None

    def bundles(self) -> list[Bundle]:
        """In order of arrival. Each fits a micro-batch."""
        if self._prefixes is None:
            return self.singles(range(len(self._sequences)))
        bundles = self._under(self._prefixes.root)
        while len(bundles) < len(self._sequences) and self._too_coarse(bundles):
            bundles.remove(dearest := max(bundles, key=lambda bundle: (len(bundle.items) > 1, bundle.flops)))
            bundles += self._halves(dearest)
        return sorted(bundles, key=lambda bundle: min(bundle.items))

    def singles(self, items: Sequence[int]) -> list[Bundle]:
        return [Bundle((item,), max(self._lengths[item], self._least_tokens), self._flops[item]) for item in items]

    def overflows(self, items: Sequence[int]) -> bool:
        """Whether a micro-batch fits the budget only by sharing, yet as a whole saves too little to share."""
        too_long = self._budget and len(items) > 1 and total(items, self._lengths) > self._budget
        return bool(too_long) and not any(self._arranged(items)[1])

    def trees(self, items: Sequence[int]) -> list[list[TrainSequence]]:
        """A micro-batch's sequences with what they share filled in, in runs that must stay together."""
        trees: list[list[TrainSequence]] = []
        for item, shared in zip(*self._arranged(items), strict=True):
            sequence = self._sequences[item]
            if not shared:
                trees.append([])
            trees[-1].append(sequence if shared == sequence.shared_prefix else replace(sequence, shared_prefix=shared))
        return trees

    def _arranged(self, items: Sequence[int]) -> tuple[Sequence[int], list[int]]:
        if self._prefixes:
            order, shared = self._prefixes.arranged(items)
            if worth_sharing(self._config, self._saved(shared), total(items, self._flops)):
                return order, shared
        return items, [0] * len(items)

    def _under(self, prefix: Prefix) -> list[Bundle]:
        """A group that is too large is split, between its branches where that suffices."""
        parts = [
            bundle
            for branch in prefix.branches
            for bundle in (self._under(branch) if isinstance(branch, Prefix) else self.singles([branch]))
        ]
        if not prefix.length or (self._budget and prefix.length >= self._budget):
            return parts
        if self._budget:
            sizes = [max(part.tokens - prefix.length, self._least_tokens) for part in parts]
            room = self._budget - prefix.length
        else:
            sizes, room = [len(part.items) for part in parts], self._config.parallel.micro_batch_size
        bundles = []
        for members in first_fit(sizes, room):
            apart = [parts[member] for member in members]
            joined = self._bundle([item for part in apart for item in part.items])
            if self._budget:
                joined = replace(joined, tokens=prefix.length + total(members, sizes))
            flops = sum(part.flops for part in apart)
            fits = not self._budget or joined.tokens <= self._budget
            bundles += [joined] if fits and worth_sharing(self._config, flops - joined.flops, flops) else apart
        return bundles

    def _too_coarse(self, bundles: list[Bundle]) -> bool:
        """Whether a data-parallel rank would get nothing or, under `auto`, more work than if nothing were shared."""
        if len(bundles) < self._config.data_parallel_size:
            return True
        if self._config.parallel.share_prefixes == "on":
            return False
        return self._busiest_rank([bundle.flops for bundle in bundles]) > self._busiest_rank(self._flops)

    def _busiest_rank(self, flops: list[int]) -> int:
        shares = spread_evenly(range(len(flops)), flops, self._config.data_parallel_size)
        return max(total(share, flops) for share in shares)

    def _halves(self, bundle: Bundle) -> list[Bundle]:
        """Cut where the least is shared, and there as near the middle as possible."""
        assert self._prefixes
        order, shared = self._prefixes.arranged(bundle.items)
        cut = min(range(1, len(order)), key=lambda n: (shared[n], abs(2 * n - len(order))))
        return [self._bundle(order[start:stop]) for start, stop in pairwise([0, cut, len(order)])]

    def _bundle(self, items: Sequence[int]) -> Bundle:
        assert self._prefixes
        order, shared = self._prefixes.arranged(items)
        tokens, flops = total(order, self._lengths) - sum(shared), total(order, self._flops) - self._saved(shared)
        return Bundle(tuple(order), tokens, flops)

    def _saved(self, shared: Sequence[int]) -> int:
        return sum(forward_flops(self._config.architecture, tokens, 0) for tokens in shared if tokens)
