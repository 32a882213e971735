"""Keeps gloo fast when ranks outnumber cores. A GPU's collectives run on the card, where no core is fought over."""

import contextlib
import os


def avoid_preemption_on_wakeup() -> None:
    """Moves this process's threads, and those they start, to Linux's batch policy.

    A thread that sends wakes its peer, which by default takes the core at once. The sender still holds a lock, on
    which gloo's socket thread then spins. Small collectives take three to four times as long for it.
    """
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # the thread has ended, or the sandbox forbids it
            os.sched_setscheduler(int(thread), os.SCHED_BATCH, os.sched_param(0))
