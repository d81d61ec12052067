"""A level that changes over time, such as busy CPUs, averaged over any buckets without a scan."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np


class Steps(NamedTuple):
    """Several step functions, one after the other in the same arrays."""

    # Function i is at [offsets[i], offsets[i + 1]).
    offsets: np.ndarray
    time_s: np.ndarray
    # The level from that time on, and the integral up to it.
    level: np.ndarray
    area: np.ndarray

    @classmethod
    def of_intervals(cls, functions: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray | float]]) -> Self:
        """Each function is the sum of its intervals: their begins, ends and weights. NaN leaves one out."""
        times: list[np.ndarray] = [np.empty(0)]
        levels, areas = times.copy(), times.copy()
        for begin_s, end_s, weight in functions:
            real = end_s > begin_s
            weights = np.nan_to_num(np.broadcast_to(weight, real.shape)[real])
            time_s, position = np.unique(np.r_[begin_s[real], end_s[real]], return_inverse=True)
            changes = np.bincount(position, np.r_[weights, -weights], len(time_s))
            level = np.cumsum(changes, dtype=float).round(6).clip(0)
            times.append(time_s)
            levels.append(level)
            areas.append(np.r_[0.0, np.cumsum(level[:-1] * np.diff(time_s))][: len(time_s)])
        offsets = np.cumsum([len(time_s) for time_s in times])
        return cls(offsets, np.concatenate(times), np.concatenate(levels), np.concatenate(areas))

    def means(self, function: int, edges_s: np.ndarray) -> np.ndarray:
        part = slice(self.offsets[function], self.offsets[function + 1])
        time_s, level, area = self.time_s[part], self.level[part], self.area[part]
        if not len(time_s):
            return np.zeros(len(edges_s) - 1)
        step = np.searchsorted(time_s, edges_s, side="right") - 1
        inside = step.clip(0)
        level_here = np.where(step < 0, 0.0, level[inside])
        # Differences first: far into a long run, a whole integral has too few digits for a short bucket.
        within = level_here * (edges_s - time_s[inside])
        means = (np.diff(area[inside]) + np.diff(within)) / np.diff(edges_s)
        return np.where(np.diff(step) == 0, level_here[:-1], means).clip(0)
