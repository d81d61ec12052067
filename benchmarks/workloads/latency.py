"""No-ops. latency.py (chain | rounds) COUNT: each task needs the last, directly or through the driver."""

import sys

import ray
from common import join_warm_cluster, timed


@ray.remote
def increment(number):
    return number + 1


through_driver, count = sys.argv[1] == "rounds", int(sys.argv[2])
join_warm_cluster()
with timed():
    ref = increment.remote(0)
    for _ in range(count - 1):
        ref = increment.remote(ray.get(ref) if through_driver else ref)
    assert ray.get(ref) == count
