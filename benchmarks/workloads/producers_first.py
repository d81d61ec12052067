"""Sleeps. 80 producers of 20 MB, and only then their consumers: how many results are alive at once."""

import time

import ray
from common import join_warm_cluster, timed


@ray.remote
def load(number):
    time.sleep(0.1)
    return {"made": time.time(), "payload": bytes(20 * 2**20)}


@ray.remote
def reduce(block):
    time.sleep(0.1)
    return block["made"], time.time()


join_warm_cluster()
with timed() as figures:
    lifetimes = ray.get([reduce.remote(block) for block in [load.remote(number) for number in range(80)]])
    figures["peak_alive"] = max(sum(made <= now < used for made, used in lifetimes) for now, _ in lifetimes)
