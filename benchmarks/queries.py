"""What tracing a Polars query costs, and what two single-threaded ranks gain over one thread."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.guard import guard_engines

ENGINES = ("spmd", "dask", "ray")


def write_data(path, rows):
    import polars as pl

    row = pl.int_range(rows)
    columns = {
        "shop": pl.format("shop {}", row.hash(1) % 1000),
        "day": (row.hash(2) % 365).cast(pl.Int16),
        "price": row.hash(3) % 100_000 / 100,
        "discount": row.hash(4) % 10 / 100,
    }
    pl.LazyFrame().select(**columns).sink_parquet(path)


def scan_and_group(path):
    import polars as pl

    revenue = pl.col("price") * (1 - pl.col("discount"))
    recent = pl.scan_parquet(path).filter(pl.col("day") > 30)
    return recent.group_by("shop").agg(revenue.sum(), pl.col("discount").mean(), pl.len())


def interleave(variants, runs):
    """Each round's seconds, after one to warm up. The order turns, so that none always runs first."""
    names = list(variants)
    times_s = {name: [] for name in names}
    for run in range(runs + 1):
        for name in names[run % len(names) :] + names[: run % len(names)]:
            start_s = time.perf_counter()
            variants[name]()
            times_s[name].append(time.perf_counter() - start_s)
    return {name: own[1:] for name, own in times_s.items()}


def medians(times_s):
    return {name: statistics.median(own) for name, own in times_s.items()}


def median_ratio(numerators, denominators):
    """Within rounds, so that a drift in the machine's speed cancels."""
    return statistics.median(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


def tracing_cost(path, runs):
    import structlog

    import makespan
    from makespan.query import LocalEngine, hooks

    def traced(logs):
        os.environ["MAKESPAN_LOG_TRACES"] = logs
        scan_and_group(path).collect(engine=LocalEngine())

    with path.with_suffix(".log").open("w") as log, makespan.init():
        renderer = structlog.processors.JSONRenderer()
        structlog.configure(processors=[renderer], logger_factory=structlog.WriteLoggerFactory(log))
        # Inside a run, a plain `collect` would be traced too.
        variants = {"stock": lambda: hooks.collect(scan_and_group(path))}
        times_s = interleave(
            variants | {"counters": lambda: traced("0"), "detail": lambda: traced("1")}, runs
        )
    costs = {
        f"{name}_cost": median_ratio(times_s[name], times_s["stock"]) - 1 for name in ("counters", "detail")
    }
    return {"seconds": medians(times_s)} | costs


@contextlib.contextmanager
def two_ranks(kind):
    from makespan import query

    if kind == "ray":
        import ray

        with ray.init(address="local", num_cpus=2, include_dashboard=False):
            yield query.RayEngine()
    elif kind == "dask":
        from distributed import Client

        with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
            yield query.DaskEngine()
    else:
        yield query.SPMDEngine()


def rank_speedup(kind, path, runs):
    from polars.testing import assert_frame_equal

    results = {}
    with two_ranks(kind) as engine:
        leads = getattr(engine, "rank", 0) == 0

        def stock():
            if leads:
                results["stock"] = scan_and_group(path).collect()
            if kind == "spmd":
                wait_without_spinning()

        def ranks():
            results["ranks"] = scan_and_group(path).collect(engine=engine)

        times_s = interleave({"stock": stock, "ranks": ranks}, runs)
    if leads:
        assert_frame_equal(results["ranks"], results["stock"], check_row_order=False)
        speedup = median_ratio(times_s["stock"], times_s["ranks"])
        print("RESULT", json.dumps({"seconds": medians(times_s), "speedup": speedup}))


def wait_without_spinning():
    """A rank that spins in MPI would take a core, or half of one, from stock Polars."""
    from mpi4py import MPI

    barrier = MPI.COMM_WORLD.Ibarrier()
    while not barrier.Test():
        time.sleep(0.001)


def in_single_threaded_processes(kind, path, runs):
    launcher = (
        ["mpiexec", "--oversubscribe", "--mca", "btl", "self,vader", "-n", "2"] if kind == "spmd" else []
    )
    command = [sys.executable, "-m", "benchmarks.queries", "--runs", str(runs), "--inner", kind, str(path)]
    env = {"POLARS_MAX_THREADS": "1", "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    output = subprocess.check_output([*launcher, *command], env=os.environ | env, text=True)
    return json.loads(output.rpartition("RESULT ")[2].splitlines()[0])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.queries", description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rows", type=int, default=32_000_000)
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=ENGINES)
    parser.add_argument("--inner", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    scratch = guard_engines()
    if options.inner:
        return rank_speedup(options.inner[0], Path(options.inner[1]), options.runs)
    path = scratch / "sales.parquet"
    print(f"writing {options.rows:,} rows", file=sys.stderr)
    write_data(path, options.rows)
    print("tracing", file=sys.stderr)
    results = {"rows": options.rows, "tracing": tracing_cost(path, 3 * options.runs)}
    print(results["tracing"], file=sys.stderr)
    del os.environ["MAKESPAN_LOG_TRACES"]
    for kind in options.engines:
        print(f"two ranks on {kind}", file=sys.stderr)
        results[kind] = in_single_threaded_processes(kind, path, options.runs)
        print(results[kind], file=sys.stderr)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
