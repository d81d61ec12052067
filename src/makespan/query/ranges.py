"""NVTX ranges, which Nsight Systems shows on its timeline."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

DOMAIN = "makespan"


@functools.cache
def _nvtx() -> Any:
    try:
        import nvtx
    except Exception:  # absent, or built for another Python
        return None
    return nvtx


@contextlib.contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    if (nvtx := _nvtx()) is None:
        yield
        return
    # Not push and pop: spans in coroutines and generators overlap without nesting.
    started = nvtx.start_range(name.encode(errors="replace").decode(), domain=DOMAIN)
    try:
        yield
    finally:
        nvtx.end_range(started)
