"""How often a trainer, an engine or the router may be started again."""

import time

_HOUR = 3600


class RestartLimit:
    """It refills with time, so that rare failures never add up to the end of a long job."""

    def __init__(self, per_hour: int) -> None:
        self.per_hour = per_hour
        self._times: list[float] = []

    @property
    def total(self) -> int:
        return len(self._times)

    def take(self) -> bool:
        """Counts a restart, unless the last hour has had its share."""
        now = time.monotonic()
        if sum(now - moment < _HOUR for moment in self._times) >= self.per_hour:
            return False
        self._times.append(now)
        return True
