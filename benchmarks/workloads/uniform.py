"""Sleeps. uniform.py COUNT SECONDS: equal and independent tasks, which show nothing but overhead."""

import sys
import time

import ray
from common import join_warm_cluster, timed


@ray.remote
def pause(number, duration_s):
    if duration_s > 0:
        time.sleep(duration_s)
    return number


count, duration_s = int(sys.argv[1]), float(sys.argv[2])
with timed(bound=count * duration_s / join_warm_cluster()):
    numbers = ray.get([pause.remote(number, duration_s) for number in range(count)])
assert numbers == list(range(count))
