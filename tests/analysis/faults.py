"""Plain Ray programs, each with one fault and without it: faults.py NAME faulty|healthy."""

import os
import sys
import tempfile
import time

import numpy as np
import ray


@ray.remote
def nap(seconds, *inputs):
    time.sleep(seconds)


@ray.remote
def warm_up():
    time.sleep(0.3)


def stragglers(faulty):
    ray.get([nap.remote(5 if faulty and number == 7 else 0.5) for number in range(8)])


def serial_driver(faulty):
    if faulty:
        for _ in range(8):
            ray.get(nap.remote(0.5))
    else:
        ray.get([nap.remote(0.5) for _ in range(8)])


def small_tasks(faulty):
    ray.get([nap.remote(0) for _ in range(3000)] if faulty else [nap.remote(0.1) for _ in range(100)])


@ray.remote
class Store:
    def put(self):
        time.sleep(0.3)


def saturated_actor(faulty):
    store = Store.remote()
    if faulty:
        ray.get([store.put.remote() for _ in range(20)])
    else:
        for _ in range(3):
            ray.get([store.put.remote(), nap.remote(0.9)])


@ray.remote
def transform(block):
    return block[::-1]


def large_transfers(faulty):
    block = ray.put(np.ones(20_000_000 if faulty else 100, np.uint8))
    until_s = time.monotonic() + 4
    while time.monotonic() < until_s:
        block = transform.remote(block)
        ray.wait([block], fetch_local=False)


class SlowToLoad:
    def __reduce__(self):
        return time.sleep, (1,)


def slow_deserialization(faulty):
    ray.get([nap.remote(0.1, SlowToLoad()) if faulty else nap.remote(1, 0) for _ in range(16)])


@ray.remote(max_calls=1)
def once(*inputs):
    pass


def worker_startup(faulty):
    if faulty:
        result = None
        for _ in range(5):
            result = once.remote(result)
        ray.get(result)
    else:  # the first workers have to start too, so it runs until that is negligible
        ray.get(nap.remote(22 * warm_up_s))


@ray.remote
def spin(cpu_s):
    until_s = time.process_time() + cpu_s
    while time.process_time() < until_s:
        pass


def unused_cpus(faulty):
    ray.get([spin.options(num_cpus=2).remote(0.3) for _ in range(20)] if faulty else spin.remote(1))


@ray.remote(retry_exceptions=True, max_retries=1)
def flaky(marker):
    time.sleep(1)
    if os.path.exists(marker):
        os.remove(marker)
        raise OSError("try again")


def retries(faulty):
    with tempfile.TemporaryDirectory() as folder:
        if faulty:
            open(f"{folder}/fail", "x").close()
        ray.get(flaky.remote(f"{folder}/fail"))


if __name__ == "__main__":
    ray.init(log_to_driver=False)
    began_s = time.monotonic()
    ray.get([warm_up.remote() for _ in range(int(ray.cluster_resources()["CPU"]))])
    warm_up_s = time.monotonic() - began_s - 0.3
    globals()[sys.argv[1]](sys.argv[2] == "faulty")
