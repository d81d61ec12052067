"""What the Dask and Spark benchmarks share: the same job, by turns on the engine's scheduler and on ours."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable

import makespan

SHORT_S, LONG_S = 0.25, 4.0
Trial = Callable[[], tuple[object, dict[str, float]]]
"""Runs a job once, and returns its result and figures."""


def parse_arguments(description: str, jobs: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each job on each scheduler")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of the real work")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    return parser.parse_args()


def long_tail_seconds(slots: int) -> list[float]:
    """The short tasks fill all slots but one for as long as the long one takes, which comes last."""
    return [SHORT_S] * round((slots - 1) * LONG_S / SHORT_S) + [LONG_S]


def timed(job: Callable[[], object]) -> tuple[object, dict[str, float]]:
    start_s = time.perf_counter()
    result = job()
    return result, {"seconds": time.perf_counter() - start_s}


def compare(trials: dict[str, Trial], runs: int) -> None:
    """Each job's first run under makespan gives it a history, and is reported apart."""
    results = {}
    for name, trial in trials.items():
        expected, first = _run(name, trial, "makespan")
        figures: dict[str, list[dict[str, float]]] = {"stock": [], "makespan": []}
        for run in range(runs):
            for scheduler in ("stock", "makespan")[:: -1 if run % 2 else 1]:
                result, measured = _run(name, trial, scheduler)
                if result != expected:
                    sys.exit(f"{name}: a run on {scheduler} gave {result!r:.200}, not {expected!r:.200}")
                figures[scheduler].append(measured)
        stock, ours = (
            {key: statistics.median(each[key] for each in figures[scheduler]) for key in first}
            for scheduler in figures
        )
        ratios = {f"{key}_ratio": ours[key] / stock[key] for key in first if key != "seconds"}
        speedup = stock["seconds"] / ours["seconds"]
        results[name] = {"speedup": speedup, **ratios, "first_run": first, **figures}
    print(json.dumps(results, indent=2))


def _run(name: str, trial: Trial, scheduler: str) -> tuple[object, dict[str, float]]:
    with makespan.init() if scheduler == "makespan" else contextlib.nullcontext():
        result, figures = trial()
    print(f"{name} on {scheduler}: {figures}", file=sys.stderr, flush=True)
    return result, figures
