"""Everything private that we use of Polars. Nothing here may be used unless `is_usable()`."""

import contextlib
import functools
import os
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import polars as pl

from makespan.model.errors import warn_once

# Tested: from the first up to, but without, the second.
SUPPORTED_VERSIONS = ((2, 2), (2, 3))
_OBSERVER_MODULE = "polars_nanook"
_LIBRARY_FILES = (
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(pl.__file__) + os.sep,
    contextlib.__file__,
)

BaseEngine: Any = pl.StreamingEngine
"""Implements sinks and `execute` on top of `collect`, and runs everything else in this process."""

_stock_collect = BaseEngine.collect
_stock_collect_all = BaseEngine.collect_all
_registering = threading.Lock()
_thread = threading.local()


class Observation:
    """One query as Polars' observer reports it. The in-memory engine has no physical plan or counters."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._plans: tuple[bytes | None, bytes | None] = (None, None)

    def plans(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The logical and the physical nodes, each starting with the root."""
        logical, physical = (msgspec.msgpack.decode(plan) if plan else None for plan in self._plans)
        return logical or [], physical or []

    def counters(self) -> dict[int, dict[str, Any]]:
        """By physical node. Any thread may ask, also while the query runs."""
        if self._handle is None:
            return {}
        nodes = msgspec.msgpack.decode(self._handle.snapshot_query_metrics())["nodes"]
        return {node["phys_node_key"]: node for node in nodes}


class _Observer:
    """Polars calls this on the thread that collects."""

    def on_query_started(self, *_: object) -> None: ...

    def on_query_failed(self, *_: object) -> None: ...

    def close(self) -> None: ...

    def on_query_planned(self, _: object, handle: Any, logical: bytes, physical: bytes | None) -> "_Observer":
        if (observation := getattr(_thread, "observation", None)) is not None:
            observation._handle, observation._plans = handle, (logical, physical)
        return self


class _Engine(BaseEngine):
    def __init__(self, name: str, observed: bool) -> None:
        self._chosen_name = name
        self._observed = observed

    @property
    def name(self) -> str:
        return self._chosen_name

    def _with_monitoring(self, optimizations: Any) -> Any:
        if not self._observed:
            return super()._with_monitoring(optimizations)
        optimizations = optimizations.__copy__()
        optimizations._pyoptflags.query_monitoring = True
        return optimizations


def collect(
    frames: pl.LazyFrame | list[pl.LazyFrame],
    optimizations: Any = None,
    observation: Observation | None = None,
    engine_name: str = "streaming",
    **arguments: Any,
) -> Any:
    """As stock Polars would, past our own patch and whatever engine the user made the default."""
    run = _stock_collect_all if isinstance(frames, list) else _stock_collect
    arguments["optimizations"] = optimizations or pl.QueryOptFlags()
    if observation is not None:
        try:
            with _observing(observation):
                return run(_Engine(engine_name, observed=True), frames, **arguments)
        except pl.exceptions.PanicException:
            # Polars cannot describe every plan that it can run, such as one with a date beyond its calendar.
            if any(observation._plans):  # it had begun to run
                raise
    result = run(_Engine(engine_name, observed=False), frames, **arguments)
    if observation is not None:
        warn_once("polars-plan", "Polars panicked on describing a plan. The query ran without counters.")
    return result


@functools.cache
def _register_observer() -> None:
    stand_in = types.ModuleType(_OBSERVER_MODULE)
    stand_in.QueryCloudObserver = _Observer  # type: ignore[attr-defined]
    real = sys.modules.get(_OBSERVER_MODULE)
    sys.modules[_OBSERVER_MODULE] = stand_in
    try:
        pl._plr.set_query_monitoring(True)
    finally:
        if real is None:
            del sys.modules[_OBSERVER_MODULE]
        else:
            sys.modules[_OBSERVER_MODULE] = real


@contextlib.contextmanager
def _observing(observation: Observation) -> Iterator[None]:
    with _registering:
        # Polars has one slot. It fills it again before each query that the user monitors, so we do too.
        if _OBSERVER_MODULE in sys.modules:
            _register_observer.cache_clear()
        _register_observer()
    outer = getattr(_thread, "observation", None)
    _thread.observation = observation
    try:
        yield
    finally:
        _thread.observation = outer


def user_monitors() -> bool:
    from polars._utils.monitoring import monitoring_enabled_globally

    return bool(monitoring_enabled_globally())


def divert_queries(run: Callable[[Any, Any, str], Any]) -> None:
    """Send lazy queries on Polars' own CPU engines to `run(frames, optimizations, engine_name)`."""
    if not _is_supported_version():
        is_usable()  # says so
        return
    from polars.lazyframe.engine import _AutoEngine, _LocalEngine

    stock_engines = (_AutoEngine, pl.InMemoryEngine, pl.StreamingEngine)

    def divert(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def method(engine: Any, frames: Any, *, optimizations: Any, **arguments: Any) -> Any:
            # Every DataFrame method is an eager query, and there may be millions.
            ordinary = not (optimizations._pyoptflags.eager or any(arguments.values()))
            if ordinary and type(engine) in stock_engines and engine.monitoring is None:
                return run(
                    list(frames) if stock is _stock_collect_all else frames, optimizations, engine.name
                )
            return stock(engine, frames, optimizations=optimizations, **arguments)

        return method

    _LocalEngine.collect, _LocalEngine.collect_all = divert(_stock_collect), divert(_stock_collect_all)
    # Otherwise Polars' warnings would name our frames, and Python would show only the first of them.
    sys.modules["polars._warnings"].find_stacklevel = lambda: program_frame()[1] - 1  # type: ignore[attr-defined]


def program_frame() -> tuple[types.FrameType, int]:
    """The innermost frame that is neither ours nor Polars', and how many lie within it."""
    frame, depth = sys._getframe(), 0
    while frame.f_back is not None and (
        frame.f_code.co_filename.startswith(_LIBRARY_FILES)
        or frame.f_code.co_qualname.startswith("singledispatch.")
    ):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def scan_paths(scan: pl.LazyFrame) -> list[str]:
    """The files of a bare scan, in the order in which it reads them."""
    node = scan._ldf.visit().view_current_node()
    return list(getattr(node, "paths", ()))


def row_group_rows(path: str) -> list[int]:
    metadata = msgspec.json.decode(pl._plr._parquet_metadata_pruned_json(path, [], []))
    return [group["num_rows"] for group in metadata["row_groups"]]


def node_schemas(frame: pl.LazyFrame, optimizations: Any, logical: list[dict[str, Any]]) -> dict[int, Any]:
    """The schemas of an observed plan's nodes, where planning it again is safe and gives the same nodes."""
    for node in logical:
        properties = node["properties"]
        # The visitor keeps the GIL, so it deadlocks on whatever calls Python from another thread.
        if properties["type"] in ("Resolver", "PythonScan") or "://" in (
            properties.get("first_source") or ""
        ):
            return {}
        if properties["type"] == "Scan" and not _is_file_scan(properties):
            return {}
    expected = {node["id"]: node["input_ids"] for node in logical}
    visitor = frame._ldf.with_optimizations(optimizations._pyoptflags).visit()
    schemas, pending = {}, [visitor.get_node()]
    while pending:
        if (node_id := pending.pop()) not in schemas:
            visitor.set_node(node_id)
            schemas[node_id], inputs = visitor.get_schema(), visitor.get_inputs()
            if expected.get(node_id) != inputs:
                return {}
            pending += inputs
    return schemas


def _is_file_scan(properties: dict[str, Any]) -> bool:
    from_table_format = properties["has_table_statistics"] or properties["column_mapping_type"]
    return properties["scan_type"].lower() in ("parquet", "csv", "ipc", "ndjson") and not from_table_format


@functools.cache
def is_usable() -> bool:
    """Whether this Polars behaves as we need. Warns once if not."""
    try:
        _self_test()
    except (Exception, pl.exceptions.PanicException) as error:
        warn_once("polars-hooks", f"Polars {pl.__version__}: {error}. Queries run untraced, in one process.")
        return False
    return True


def _is_supported_version() -> bool:
    version = tuple(int(part) for part in re.findall(r"\d+", pl.__version__)[:2])
    return SUPPORTED_VERSIONS[0] <= version < SUPPORTED_VERSIONS[1]


def _self_test() -> None:
    if not _is_supported_version():
        raise RuntimeError("only {}.{} is supported".format(*SUPPORTED_VERSIONS[0]))
    from makespan.query import dsl

    frame = pl.LazyFrame({"a": [1, 2, 3]}).filter(pl.col("a") > 1)
    observation = Observation()
    rows = collect(dsl.build(dsl.parse(frame)), observation=observation).height
    logical, physical = observation.plans()
    received = observation.counters()[physical[0]["id"]]["rows_received"]
    if (rows, received, physical[0]["ir_node_id"]) != (2, 2, logical[0]["id"]):
        raise RuntimeError("its query observer gave wrong counts")
