"""Sleeps. A driver that keeps its refs in a dict and takes results as they come."""

import random
import time

import ray
from common import join_warm_cluster, timed


@ray.remote
def fetch(page):
    time.sleep(random.Random(page).uniform(0.02, 0.2))
    return page


count = 30 * join_warm_cluster()
with timed():
    pages = {fetch.remote(page): page for page in range(count)}
    while pages:
        (ready,), _ = ray.wait(list(pages))
        assert ray.get(ready) == pages.pop(ready)
