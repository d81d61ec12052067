"""The program whose run and history lie beside it. Never record them again: add a new folder instead."""

import time

import ray

import makespan


@ray.remote
def load(shard):
    with makespan.span("read", shard=shard):
        time.sleep(0.6 if shard == "large" else 0.1)
    return len(shard)


@ray.remote
def total(*sizes):
    return sum(sizes) + ray.get(load.remote("nested"))


@ray.remote(max_retries=0)
def fail():
    raise ValueError("planted")


@ray.remote
class Tally:
    def add(self, number):
        return number + 1


ray.init()
size = ray.get(total.remote(*[load.remote(shard) for shard in ("a", "b", "large")]))
print(ray.get(Tally.remote().add.remote(size)))
ray.wait([fail.remote()])
