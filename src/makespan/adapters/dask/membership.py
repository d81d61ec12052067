"""A scheduler or worker outlives its jobs, and several of them may share one process with the driver."""

import threading
from collections import Counter

from makespan.adapters.process import JobProcess, Role, join_job
from makespan.model.job import JobSettings

_members: Counter[JobProcess] = Counter()
_lock = threading.Lock()


def join(settings: JobSettings, role: Role, address: str | None = None) -> JobProcess:
    with _lock:
        process = join_job(settings, "dask", address, address, role)
        _members[process] += 1
        return process


def leave(process: JobProcess) -> None:
    """It sends the last records, so keep it off the event loop."""
    with _lock:
        _members[process] -= 1
        if _members[process] > 0:
            return
        del _members[process]
        if process.description.role != "driver":
            process.leave()
