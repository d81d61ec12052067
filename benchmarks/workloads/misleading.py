"""Sleeps. Calls whose durations cannot be told from their arguments, and can be turned upside down."""

import random
import time

import ray
from common import join_warm_cluster, reversed_truth, timed

count = 12 * join_warm_cluster()
durations_s = sorted(min(random.Random(seed).lognormvariate(-1.4, 0.9), 2) for seed in range(count))
if reversed_truth():
    durations_s.reverse()


@ray.remote
def process(shard):
    time.sleep(durations_s[shard])


with timed():
    ray.get([process.remote(shard) for shard in random.Random(0).sample(range(count), count)])
