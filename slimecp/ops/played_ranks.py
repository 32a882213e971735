"""Two context-parallel ranks, played by one thread without a process group.

The second rank makes its whole pass while the first waits for their exchange. So a pass may hold only one exchange,
as that of every op does.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from slimecp.ops.layout import SequenceLayout


class PlayedRanks:
    def __init__(self, seq_lens: Sequence[int], shared: Sequence[int]) -> None:
        self.layouts = [_PlayedLayout(self, rank, seq_lens, shared) for rank in range(2)]
        self._offers: list[Tensor] = []
        self._second_pass: Callable[[], object] = lambda: None

    def run[Result](self, one_pass: Callable[[int], Result]) -> list[Result]:
        """Forward or backward, given the rank."""
        self._offers = []
        self._second_pass = second_pass = cache(partial(one_pass, 1))
        try:
            return [one_pass(0), second_pass()]
        finally:
            self._offers, self._second_pass = [], lambda: None  # they hold the pass's tensors

    def exchange(self, rank: int, offer: Tensor) -> Callable[[], list[Tensor]]:
        self._offers.append(offer.clone())

        def wait() -> list[Tensor]:
            if rank == 0:
                self._second_pass()
            first, second = self._offers
            return [first, second]

        return wait


class _PlayedLayout(SequenceLayout):
    def __init__(self, ranks: PlayedRanks, rank: int, seq_lens: Sequence[int], shared: Sequence[int]) -> None:
        self._ranks, self._rank = ranks, rank
        super().__init__(seq_lens, shared=shared)

    def _size_and_rank(self) -> tuple[int, int]:
        return 2, self._rank

    def start_all_gather(self, local: Tensor) -> Callable[[], Tensor]:
        offers = self._ranks.exchange(self._rank, local)
        return lambda: torch.cat(offers())

    def start_reduce_scatter(self, gathered: Tensor) -> Callable[[], Tensor]:
        offers = self._ranks.exchange(self._rank, gathered)
        return lambda: torch.stack(offers()).sum(0).chunk(2)[self._rank]
