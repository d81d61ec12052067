"""Sleeps. Enough 0.25 s shards to keep all CPUs but one busy for 4 s, and last a shard of 4 s."""

import time

import ray
from common import join_warm_cluster, timed


@ray.remote
def process(shard):
    time.sleep(4 if shard == "huge" else 0.25)


others = join_warm_cluster() - 1
with timed(bound=4):
    ray.get([process.remote(shard) for shard in [*range(16 * others), "huge"]])
