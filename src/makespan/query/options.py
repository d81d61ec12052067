"""What the user can choose, in code and in the environment."""

import os
from dataclasses import dataclass
from typing import Self

from makespan.model.errors import warn_once

MAX_RANKS = 1024
_TRUE = ("1", "true", "y", "yes", "on")
_FALSE = ("0", "false", "n", "no", "off")


def read_switch(*variables: str, default: bool) -> bool:
    """The first of the variables that is set decides."""
    for variable in variables:
        if text := os.environ.get(variable, "").strip().lower():
            if text in _TRUE or text in _FALSE:
                return text in _TRUE
            warn_once(variable, f"{variable}={text!r} is ignored. Set it to 1 or 0.")
    return default


@dataclass(frozen=True, kw_only=True)
class StreamingOptions:
    """How an engine runs its queries."""

    statistics: bool | None = None
    """Keep statistics for each rank. None reads RAPIDSMPF_STATISTICS."""
    nranks: int | None = None
    """On Ray and Dask, how many parts the data is cut into. None follows the cluster's size."""
    broadcast_rows: int = 500_000
    """A side of a join that is estimated at no more rows than this goes to every rank."""
    detail: bool | None = None
    """Sample when each node runs, and read memory. None reads MAKESPAN_QUERY_DETAIL."""

    def __post_init__(self) -> None:
        if self.nranks is not None and not (type(self.nranks) is int and 1 <= self.nranks <= MAX_RANKS):
            raise ValueError(f"nranks must be a whole number from 1 to {MAX_RANKS}, not {self.nranks!r}")
        if type(self.broadcast_rows) is not int or self.broadcast_rows < 0:
            raise ValueError(f"broadcast_rows must be a whole number from 0, not {self.broadcast_rows!r}")
        for name in ("statistics", "detail"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True, False or None, not {getattr(self, name)!r}")


@dataclass(frozen=True)
class TraceSettings:
    """What is measured beyond Polars' counters, and whether it is logged."""

    log: bool
    sample: bool
    memory: bool
    frames: bool

    @classmethod
    def read(cls, detail: bool | None) -> Self:
        def switch(suffix: str, default: bool) -> bool:
            names = (f"{prefix}_LOG_TRACES{suffix}" for prefix in ("MAKESPAN", "CUDF_POLARS"))
            return read_switch(*names, default=default)

        log = switch("", False)
        if detail is None:
            detail = read_switch("MAKESPAN_QUERY_DETAIL", default=log)
        wanted = log or detail
        return cls(log, detail, wanted and switch("_MEMORY", True), wanted and switch("_DATAFRAMES", True))
