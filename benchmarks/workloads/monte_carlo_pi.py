"""Computes. monte_carlo_pi.py POINTS: ten tasks of that many random points each. Workers start cold."""

import random
import sys

import ray
from common import timed


@ray.remote
def count_hits(seed, points):
    draw = random.Random(seed).random
    return sum(draw() ** 2 + draw() ** 2 <= 1 for _ in range(points))


points = int(sys.argv[1])
ray.init(log_to_driver=False)
with timed() as figures:
    figures["pi"] = 4 * sum(ray.get([count_hits.remote(seed, points) for seed in range(10)])) / (10 * points)
