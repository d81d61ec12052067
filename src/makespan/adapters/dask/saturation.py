"""When a worker should hold a task in reserve, as it does under Dask's own `worker-saturation`.

The service sends no producers of large results ahead, since a backlog of them would fill memory. But a thread
waits some milliseconds for each task that is not, which is much of the run time of a task on one chunk.
"""

import math
from typing import Any

_SATURATION = 1.1
_LARGE_BYTES = 1 << 20
_BRIEF_S = 0.2
_STREAK = 8


class Saturation:
    """On while the cluster keeps finishing brief tasks on large data."""

    def __init__(self) -> None:
        self._streak = 0
        self._streak_at_tick = 0

    def slots(self, threads: int) -> int:
        return math.ceil(threads * _SATURATION) if self._streak >= _STREAK else threads

    def observe(self, ts: Any, run_s: float) -> bool:
        """Whether this finished task changes `slots`."""
        was_on = self._streak >= _STREAK
        if run_s > _BRIEF_S:
            self._streak = self._streak_at_tick = 0
        elif ts.nbytes >= _LARGE_BYTES or any(each.nbytes >= _LARGE_BYTES for each in ts.dependencies):
            self._streak += 1
        return was_on != (self._streak >= _STREAK)

    def tick(self) -> None:
        """A streak ends if it has not grown since the last call."""
        if self._streak == self._streak_at_tick:
            self._streak = 0
        self._streak_at_tick = self._streak
