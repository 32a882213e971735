"""A rank's tokens as a kernel sees them: blocks of equal size, cut into pieces."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._guards import detect_fake_mode

T = TypeVar("T")


@dataclass(frozen=True)
class Piece:
    """The part of one segment that lies in one block. Unless prefixes are shared, a segment is a sample."""

    start: int  # among this rank's tokens
    length: int
    before: int  # tokens of the segment in earlier blocks
    after: int  # tokens of the segment in later blocks
    inherited: int = 0  # tokens of the shared prefix that the segment continues
    segment: int = 0  # its number in the layout

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def position(self) -> int:
        """Of its first token, within its samples."""
        return self.inherited + self.before


@dataclass(frozen=True)
class Block:
    """One of this rank's contiguous stretches of the stream."""

    index: int  # in stream order
    start: int  # among this rank's tokens
    pieces: tuple[Piece, ...]


class LocalBlocks:
    def __init__(self, blocks: Iterable[Block], block_tokens: int) -> None:
        self.blocks, self.block_tokens = tuple(blocks), block_tokens
        self.local_tokens = len(self.blocks) * block_tokens
        self.pieces = tuple(piece for block in self.blocks for piece in block.pieces)
        self._cache: dict[Hashable, Any] = {}

    def positions(self, device: torch.device | str) -> Tensor:
        """int64 [local tokens]: each token's position within its sample."""
        return self.table("positions", device, self.host_positions)

    def host_positions(self) -> NDArray[np.int64]:
        return self.count_from([piece.position for piece in self.pieces])

    def count_from(self, firsts: list[int]) -> NDArray[np.int64]:
        """Numbers the tokens of each piece, starting at that piece's entry."""
        offsets = np.array(firsts, dtype=np.int64) - [piece.start for piece in self.pieces]
        return np.arange(self.local_tokens) + np.repeat(offsets, [piece.length for piece in self.pieces])

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Metadata is built by the first layer that asks for it."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def table(self, key: Hashable, device: torch.device | str, build: Callable[[], NDArray[Any]]) -> Tensor:
        """A cached host array on `device`."""
        return self.cached((key, torch.device(device)), lambda: upload(build(), device))


def upload(array: NDArray[Any], device: torch.device | str) -> Tensor:
    """Copy a host array to `device` without waiting for the work queued there."""
    host = torch.from_numpy(array)
    if torch.device(device).type == "cuda" and detect_fake_mode() is None:
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
