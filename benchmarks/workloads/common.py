"""What the workloads share. They are plain Ray programs, and print one `RESULT {json}` line."""

import contextlib
import json
import os
import time

import ray


@ray.remote
def _hold_a_cpu(seconds):
    time.sleep(seconds)
    return ray.get_runtime_context().get_worker_id()


def join_warm_cluster():
    """Returns the number of CPUs, once each has a worker: their start is not what is measured."""
    ray.init(log_to_driver=False)
    cpus = round(ray.cluster_resources()["CPU"])
    for _ in range(12):
        if len(set(ray.get([_hold_a_cpu.remote(0.3) for _ in range(cpus)]))) == cpus:
            break
    return cpus


def publish(**figures):
    print("RESULT", json.dumps(figures), flush=True)


@contextlib.contextmanager
def timed(**figures):
    """Yields a dict for further figures."""
    began_s = time.perf_counter()
    yield figures
    publish(seconds=time.perf_counter() - began_s, **figures)


def reversed_truth():
    """Whether to give the same calls the opposite durations, which spoils the history."""
    return bool(os.environ.get("BENCHMARK_REVERSED"))


def new_board():
    """An actor that carries figures from training workers to the driver. `post` returns all so far."""

    @ray.remote(num_cpus=0)
    class Board:
        def __init__(self):
            self.figures = {}

        def post(self, **figures):
            self.figures.update(figures)
            return self.figures

    return Board.remote()
