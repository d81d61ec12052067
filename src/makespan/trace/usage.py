"""Cheap readings of this process's memory."""

import contextlib
import mmap
import os
import resource
import sys

_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class MemoryGauge:
    """Resident memory without shared pages, which belong to the engine's object store or to libraries."""

    def __init__(self) -> None:
        self._statm: int | None = None
        with contextlib.suppress(OSError):
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._high_water_bytes = _high_water_bytes()

    def peak_bytes(self) -> int | None:
        """The size now, or the peak since the last reading if that set a record for the process."""
        high_water_bytes = _high_water_bytes()
        record_bytes = high_water_bytes if high_water_bytes > self._high_water_bytes else 0
        self._high_water_bytes = high_water_bytes
        if self._statm is None:
            return record_bytes or None
        _, resident_pages, shared_pages, _ = os.pread(self._statm, 128, 0).split(None, 3)
        return max(int(resident_pages) * mmap.PAGESIZE, record_bytes) - int(shared_pages) * mmap.PAGESIZE


def _high_water_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES
