"""Traced queries in this process."""

from types import TracebackType
from typing import Any, Self

import polars as pl

from makespan.query import hooks
from makespan.query.measure import Trace
from makespan.query.options import StreamingOptions
from makespan.query.tracing import trace_locally

_TIMINGS_SCHEMA = {
    "node": pl.String,
    "type": pl.String,
    "children": pl.List(pl.String),
    "rows_in": pl.Int64,
    "rows_out": pl.Int64,
    "chunks": pl.Int64,
    "busy_ns": pl.Int64,
    "io_bytes": pl.Int64,
    "io_ns": pl.Int64,
    "bytes_out": pl.Int64,
    "bytes_estimated": pl.Boolean,
    "start_ns": pl.Int64,
    "finish_ns": pl.Int64,
    "sampled": pl.Boolean,
    "properties": pl.String,
}


class LocalEngine(hooks.BaseEngine):
    """Polars' streaming engine, traced: `lazyframe.collect(engine=LocalEngine())`."""

    def __init__(self, options: StreamingOptions | None = None) -> None:
        if not isinstance(options, StreamingOptions | None):
            raise TypeError(f"options must be StreamingOptions, not {type(options).__name__}")
        self.options = options or StreamingOptions()

    @classmethod
    def from_options(cls, options: StreamingOptions, **arguments: Any) -> Self:
        return cls(options, **arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...

    def collect(self, lf: pl.LazyFrame, *, optimizations: Any, **arguments: Any) -> Any:
        if any(arguments.values()):  # in the background, or with another engine's callback
            return hooks.collect(lf, optimizations, **arguments)
        return self._collect(lf, optimizations)

    def collect_all(self, lfs: Any, *, optimizations: Any) -> list[pl.DataFrame]:
        return trace_locally(list(lfs), optimizations, detail=self.options.detail)[0]

    def _collect(self, frame: pl.LazyFrame, optimizations: Any) -> pl.DataFrame:
        return trace_locally(frame, optimizations, detail=self.options.detail)[0]


def profile(lazyframe: pl.LazyFrame, *, detail: bool | None = None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Run a query on the streaming engine. Returns its result, and a row for each node of its plan."""
    if not isinstance(lazyframe, pl.LazyFrame):
        raise TypeError(f"profile needs a LazyFrame, not {type(lazyframe).__name__}. Try `frame.lazy()`.")
    result, trace = trace_locally(lazyframe, pl.QueryOptFlags(), detail=detail)
    return result, _timings(trace)


def _timings(trace: Trace) -> pl.DataFrame:
    rows = []
    for node, actor in zip(trace.nodes, trace.actors, strict=True):
        row: dict[str, Any] = {name: getattr(actor, name, None) for name in _TIMINGS_SCHEMA}
        row["type"], row["children"] = node.type, list(node.children)
        row["properties"] = "; ".join(f"{name}: {value}" for name, value in node.properties.items())
        for name in ("start_ns", "finish_ns"):
            row[name] = row[name] and row[name] - (trace.actors[0].start_ns or 0)
        rows.append(row)
    return pl.DataFrame(rows, schema=_TIMINGS_SCHEMA)
