"""Polars queries, traced node by node, in one process or over the ranks of Ray, Dask or MPI."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from makespan.query.dask_engine import DaskEngine
    from makespan.query.local_engine import LocalEngine, profile
    from makespan.query.options import StreamingOptions
    from makespan.query.processor import record_traces
    from makespan.query.ray_engine import RayEngine
    from makespan.query.spmd_engine import SPMDEngine
    from makespan.query.statistics import Statistics

__all__ = [
    "DaskEngine",
    "LocalEngine",
    "RayEngine",
    "SPMDEngine",
    "Statistics",
    "StreamingOptions",
    "profile",
    "record_traces",
]

# Every process of a job imports this package, and most never use Polars.
_MODULES = {
    "DaskEngine": "dask_engine",
    "LocalEngine": "local_engine",
    "RayEngine": "ray_engine",
    "SPMDEngine": "spmd_engine",
    "Statistics": "statistics",
    "StreamingOptions": "options",
    "profile": "local_engine",
    "record_traces": "processor",
}


def __getattr__(name: str) -> Any:
    from makespan.model.errors import import_extra

    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _MODULES[name].endswith("_engine"):
        import_extra("polars", "polars")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
