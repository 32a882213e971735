"""Tells a trainer rank that is slow from one that hangs.

A step may rightly take hours, so it has no deadline. Instead a thread of each rank watches whether the rank's other
threads move, and reports to the host of its node. One that waits for a lock, a peer or a GPU stays on one instruction.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

_GLANCE_SECONDS = 0.2
_GLANCES_PER_BEAT = 5
_RAYS_TURN_SECONDS = 5  # Ray reports a rank that is killed before it has ended it as a crash
_EXIT_SECONDS = 60  # a process gives up its GPU memory before it is gone


@dataclass(frozen=True)
class Pulse:
    pid: int
    beats: int
    moves: int
    stack: str  # where its main thread is


def send_pulses(send: Callable[[Pulse], object]) -> None:
    """Call it from the thread that does the rank's work."""
    main = threading.get_ident()

    def watch() -> None:
        beats, moves, before = 0, 0, None
        while True:
            stack = "".join(traceback.format_stack(sys._current_frames()[main], limit=8))
            send(Pulse(os.getpid(), beats := beats + 1, moves, stack))
            for _ in range(_GLANCES_PER_BEAT):
                time.sleep(_GLANCE_SECONDS)
                now = _places()
                moves, before = moves + (now != before), now

    threading.Thread(target=watch, name="pulse", daemon=True).start()


def _places() -> list[tuple[int, int]]:
    """Holds no frame, which would keep its tensors alive."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return [(id(frame), frame.f_lasti) for top in frames.values() for frame, _ in traceback.walk_stack(top)]


class RankRegister:
    """What a node's host knows of the trainer ranks on it, by names that no later rank takes."""

    def __init__(self) -> None:
        self._pulses: dict[str, Pulse] = {}
        self._processes: dict[str, psutil.Process] = {}
        self._memory_kills: dict[str, int] = {}

    def note_pulse(self, name: str, pulse: Pulse) -> None:
        self._pulses[name], self._memory_kills[name] = pulse, _memory_kills()
        if name not in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes[name] = psutil.Process(pulse.pid)

    def pulses(self) -> dict[str, Pulse]:
        return self._pulses

    def was_killed_for_memory(self, name: str) -> bool:
        """Whether the kernel has ended a process for want of memory since the rank's last pulse."""
        return name in self._memory_kills and _memory_kills() > self._memory_kills[name]

    def end_ranks(self, names: Iterable[str]) -> None:
        """Also ends frozen ones, which cannot hear Ray, and waits until they are gone."""
        processes = [self._processes[name] for name in names if name in self._processes]
        _wait_until_gone(processes, _RAYS_TURN_SECONDS)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        _wait_until_gone(processes, _EXIT_SECONDS)


def _wait_until_gone(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_holds_memory, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def _memory_kills() -> int:
    with contextlib.suppress(OSError):
        counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
        return int(counters.get("oom_kill", 0))
    return 0


class Vigil:
    """Follows the ranks' pulses during one call. It counts its own looks, so a suspended job has not hung."""

    def __init__(self, frozen_seconds: float, stuck_seconds: float) -> None:
        self._frozen_seconds, self._stuck_seconds = frozen_seconds, stuck_seconds
        self._last: dict[int, Pulse | None] = {}
        self._silent: dict[int, float] = {}
        self._still = 0.0

    def verdict(self, pulses: dict[int, Pulse | None], seconds: float) -> str | None:
        """`pulses` are of the ranks that have yet to answer, `seconds` after the last look."""
        self._still += seconds
        for rank, pulse in pulses.items():
            last = self._last.get(rank)
            self._silent[rank] = self._silent.get(rank, 0) + seconds if pulse == last else 0
            if pulse and (last is None or pulse.moves != last.moves):
                self._still = 0
        self._last = pulses
        # A frozen rank's peers stand still too, and from the same moment.
        silent = max(pulses, key=self._silent.__getitem__)
        stuck = self._still > self._stuck_seconds
        if self._silent[silent] > self._frozen_seconds / (2 if stuck else 1):
            return f"trainer rank {silent} gave no sign of life for {self._silent[silent]:.0f} s"
        if not stuck:
            return None
        places: dict[str, list[int]] = {}
        for rank, pulse in pulses.items():
            places.setdefault(pulse.stack if pulse else "", []).append(rank)
        rarest = sorted(places.items(), key=lambda place: len(place[1]))[:3]
        stacks = "".join(f"Ranks {ranks} are at:\n{stack}" for stack, ranks in rarest)
        return f"no trainer rank moved for {self._still:.0f} s (see --distributed-timeout-minutes). {stacks}".rstrip()
