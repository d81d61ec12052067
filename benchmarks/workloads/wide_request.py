"""Sleeps. How long a task that needs a whole node waits in a steady stream of one-CPU tasks."""

import itertools
import random
import time

import ray
from common import join_warm_cluster, publish


@ray.remote
def small(duration_s):
    time.sleep(duration_s)


@ray.remote(num_cpus=2)
def whole_node():
    return time.time()


durations_s = (random.Random(seed).uniform(0.2, 0.5) for seed in itertools.count())
stream = [small.remote(next(durations_s)) for _ in range(2 * join_warm_cluster())]


def keep_streaming(seconds):
    until_s = time.time() + seconds
    while time.time() < until_s:
        stream[:] = [*ray.wait(stream)[1], small.remote(next(durations_s))]


keep_streaming(1)
asked_s, started = time.time(), whole_node.remote()
keep_streaming(5)
publish(seconds=ray.get(started) - asked_s)
