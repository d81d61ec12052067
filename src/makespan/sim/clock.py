"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    """What is due at the same moment happens in the order in which it was planned."""

    def __init__(self) -> None:
        self.now_ns = 0
        self._agenda: list[tuple[int, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()

    def after(self, delay_ns: int, action: Callable[[Any], None], subject: Any) -> None:
        heapq.heappush(self._agenda, (self.now_ns + delay_ns, next(self._order), action, subject))

    def next_ns(self) -> int | None:
        return self._agenda[0][0] if self._agenda else None

    def advance_to(self, time_ns: int) -> None:
        """Do all that is due by then, which must be no later than `next_ns`."""
        self.now_ns = time_ns
        agenda = self._agenda
        while agenda and agenda[0][0] <= time_ns:
            _, _, action, subject = heapq.heappop(agenda)
            action(subject)
