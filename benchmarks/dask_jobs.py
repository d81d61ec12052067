"""Dask's own scheduler beside makespan: a long tail, an array reduction and a dataframe shuffle.

Every run has a fresh cluster, so that one run's memory does not count towards the next one's peak.
"""

import functools
import importlib
import threading
import time

import psutil

from benchmarks.engine_jobs import compare, long_tail_seconds, parse_arguments, timed
from benchmarks.guard import guard_engines

WORKERS = 2


def long_tail(client, scale):
    def convert(shard, seconds):
        time.sleep(seconds)
        return shard

    seconds = long_tail_seconds(sum(client.nthreads().values()))
    return client.gather(client.map(convert, range(len(seconds)), seconds))


def array_reduction(client, scale, chunks=(4000, 2000)):
    """By default in chunks of 64 MB, near the size that Dask itself chooses."""
    import dask.array as da

    shape = (round(100 * scale) * 1000, 2000)
    first, second = (da.random.default_rng(seed).random(shape, chunks=chunks) for seed in (1, 2))
    return ((first - second) ** 2).mean(axis=0).compute().round(9).tolist()


def dataframe_shuffle(client, scale):
    import dask.dataframe as dd
    import numpy as np
    import pandas as pd

    def partition(seed):
        numbers = np.random.default_rng(seed).integers(0, 10**5, (300_000, 4))
        return pd.DataFrame(numbers, columns=["key", "a", "b", "c"])

    frame = dd.from_map(partition, range(round(40 * scale)), meta=partition(0).head(0))
    shuffled = frame.shuffle("key", shuffle_method="p2p")
    return shuffled.map_partitions(lambda part: part.groupby("key").max()).sum().compute().tolist()


def trial(job, threads, library, scale):
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=WORKERS, threads_per_worker=threads, **options) as client:
        client.run(lambda: importlib.import_module(library).__name__)
        importlib.import_module(library)
        workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
        resident_bytes, done = [], threading.Event()

        def sample():
            while not done.wait(0.02):
                resident_bytes.append(sum(worker.memory_info().rss for worker in workers))

        threading.Thread(target=sample).start()
        try:
            result, figures = timed(lambda: job(client, scale))
        finally:
            done.set()
    return result, figures | {"peak_memory_bytes": max(resident_bytes)}


# Tasks that sleep need no real core, so the long tail has more threads.
JOBS = {
    "long_tail": (long_tail, 4, "dask"),
    "array_reduction": (array_reduction, 1, "dask.array"),
    "small_chunks": (functools.partial(array_reduction, chunks=(1000, 1000)), 1, "dask.array"),
    "dataframe_shuffle": (dataframe_shuffle, 1, "dask.dataframe"),
}

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(JOBS))
    guard_engines()
    trials = {name: functools.partial(trial, *JOBS[name], arguments.scale) for name in arguments.jobs}
    compare(trials, arguments.runs)
