"""Memory readings, under the names that trace records use. A source that is absent gives no field."""

import contextlib
import functools
import os
import sys
from typing import Any

import psutil

_RMM_FIELDS = ("current_bytes", "current_count", "peak_bytes", "peak_count", "total_bytes", "total_count")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def read_memory(phase: str) -> dict[str, int]:
    """`phase` is input or output."""
    readings = {"host_current_bytes": resident_bytes()}
    # Only a program that has imported RMM can have allocated through it.
    if rmm_statistics := sys.modules.get("rmm.statistics"):
        with contextlib.suppress(Exception):
            if (statistics := rmm_statistics.get_statistics()) is not None:
                readings |= {f"rmm_{name}": getattr(statistics, name) for name in _RMM_FIELDS}
    if used_bytes := _gpu_bytes():
        readings["nvml_current_bytes"] = sum(used_bytes)
    return {f"{name}_{phase}": value for name, value in readings.items()}


def _gpu_bytes() -> list[int]:
    """What this process holds on each GPU that it uses."""
    used_bytes = []
    for device in _gpus():
        with contextlib.suppress(Exception):
            for process in sys.modules["pynvml"].nvmlDeviceGetComputeRunningProcesses(device):
                if process.pid == os.getpid() and process.usedGpuMemory is not None:
                    used_bytes.append(process.usedGpuMemory)
    return used_bytes


@functools.cache
def _gpus() -> list[Any]:
    try:
        import pynvml

        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except Exception:  # no package, no driver or no GPU
        return []
