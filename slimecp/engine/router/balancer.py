"""Which engine gets a request: the one that has its prompt cached, or else the one with least to do.

A group's samples post the same prompt, and a later turn posts a longer one that begins with it. So prompts alone tell
what belongs together, whichever HTTP client a plugin uses.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

_BLOCK_BYTES = 1024
_PROMPTS_KEPT = 1 << 15
_KEYS_KEPT = 1 << 17
_TOLERANCE = 1.15  # a cached prompt is worth this much more load than the idlest engine has

type _Mark = tuple[int, bytes]  # a prompt: the hash of its whole blocks, and the bytes after them


@dataclass(eq=False)
class _Home:
    """The engine of one prompt."""

    engine: str
    seats: int  # for samples of its group that are still to come
    reserves: bool  # a group's first prompt: its empty seats count as load while any of its requests runs
    running: int = 0
    answered: bool = False

    @property
    def load(self) -> int:
        return self.running + (self.seats if self.running and self.reserves else 0)


@dataclass
class Balancer:
    group_size: int
    groups: int  # that a rollout starts at once
    loads: Counter[str] = field(default_factory=Counter)  # requests that run or are about to, by engine
    _placed: Counter[str] = field(default_factory=Counter)
    _homes: OrderedDict[_Mark, _Home] = field(default_factory=OrderedDict)
    _tail_lengths: dict[int, Counter[int]] = field(default_factory=dict)  # of the known prompts, by their blocks' hash
    _pinned: OrderedDict[str, str] = field(default_factory=OrderedDict)

    @contextlib.contextmanager
    def engine_for(self, prompt: bytes, engines: Collection[str], key: str | None = None) -> Iterator[str]:
        """Counts the request for as long as the block runs. Requests with one `key` stay on one engine."""
        if key and self._pinned.get(key) in engines:
            home = _Home(self._pinned[key], seats=1, reserves=False)
        else:
            home = self._home(prompt, engines)
        if key:
            self._pinned[key] = home.engine
            self._pinned.move_to_end(key)
            if len(self._pinned) > _KEYS_KEPT:
                self._pinned.popitem(last=False)
        self._count(home, running=1, seats=-1)
        try:
            yield home.engine
            home.answered = True
        finally:
            self._count(home, running=-1, seats=0)

    def _count(self, home: _Home, running: int, seats: int) -> None:
        before = home.load
        home.running, home.seats = home.running + running, home.seats + seats
        self.loads[home.engine] += home.load - before

    def _home(self, prompt: bytes, engines: Collection[str]) -> _Home:
        # Among equals the engines take turns, so that quick requests spread too.
        idlest = min(engines, key=lambda engine: (self.loads[engine], self._placed[engine]))

        def has_room(home: _Home) -> bool:
            return home.engine in engines and self.loads[home.engine] <= _TOLERANCE * self.loads[idlest] + seats

        # With fewer groups than engines, whole groups would leave some engines with nothing.
        seats = min(self.group_size, -(-self.group_size * self.groups // len(engines)))
        hashes = _running_hashes(prompt)
        mark = hashes[-1], prompt[(len(hashes) - 1) * _BLOCK_BYTES :]
        same = self._homes.get(mark)
        if same and same.seats and same.engine in engines and (same.running or has_room(same)):
            return same
        earlier = None if same and same.reserves else self._earlier_turn(prompt, hashes)
        if earlier and has_room(earlier):
            home = _Home(earlier.engine, seats, reserves=False)
        else:
            home = _Home(idlest, seats, reserves=not earlier)
            self._placed[idlest] += 1
        self._remember(mark, home)
        return home

    def _earlier_turn(self, prompt: bytes, hashes: list[int]) -> _Home | None:
        """The longest prompt that has had an answer and with which this one begins."""
        for blocks, blocks_hash in reversed(list(enumerate(hashes))):
            start = blocks * _BLOCK_BYTES
            for length in sorted(self._tail_lengths.get(blocks_hash, ()), reverse=True):
                home = self._homes.get((blocks_hash, prompt[start : start + length]))
                if home and home.answered and 0 < start + length < len(prompt):
                    return home
        return None

    def _remember(self, mark: _Mark, home: _Home) -> None:
        if not self._homes.pop(mark, None):
            self._tail_lengths.setdefault(mark[0], Counter())[len(mark[1])] += 1
        self._homes[mark] = home
        if len(self._homes) > _PROMPTS_KEPT:
            (blocks_hash, tail), _ = self._homes.popitem(last=False)
            self._tail_lengths[blocks_hash] -= Counter([len(tail)])
            if not self._tail_lengths[blocks_hash]:
                del self._tail_lengths[blocks_hash]


def _running_hashes(prompt: bytes) -> list[int]:
    """Of the first 0, 1, 2, ... whole blocks."""
    hashes = [0]
    for end in range(_BLOCK_BYTES, len(prompt) + 1, _BLOCK_BYTES):
        hashes.append(hash((hashes[-1], prompt[end - _BLOCK_BYTES : end])))
    return hashes
