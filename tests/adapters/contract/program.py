"""One job, written for each engine, on two nodes with one slot each. It knows nothing of makespan."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.adapters.contract.remote import serve


def probe(index, gate, node):
    """Says when and where it ran. With a gate, it signs in and then waits for that file."""
    start_ns = time.time_ns()
    if gate:
        Path(f"{gate}-reached-{index}").touch()
        deadline_s = time.monotonic() + 120
        while not os.path.exists(gate) and time.monotonic() < deadline_s:
            time.sleep(0.02)
    return {"index": index, "node": node(), "start_ns": start_ns}


def square(number):
    time.sleep(0.05)
    return number * number


def total(*numbers):
    time.sleep(0.05)
    return sum(numbers)


class Ray:
    def __init__(self):
        import ray
        from ray.cluster_utils import Cluster

        self.ray, self.cluster = ray, Cluster()
        self.cluster.add_node(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
        self.cluster.add_node(num_cpus=1, object_store_memory=80 << 20)
        ray.init(address=self.cluster.address, log_to_driver=False)

    def probes(self, count, gate):
        ray, remote = self.ray, self.ray.remote(probe)
        node = lambda: ray.get_runtime_context().get_node_id()  # noqa: E731
        return ray.get([remote.remote(index, gate, node) for index in range(count)])

    def sum_of_squares(self, count):
        remote = self.ray.remote(square)
        return self.ray.get(self.ray.remote(total).remote(*map(remote.remote, range(count))))

    def close(self):
        self.ray.shutdown()
        self.cluster.shutdown()


class Dask:
    def __init__(self):
        from distributed import Client

        self.client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        self.close = self.client.close

    def probes(self, count, gate):
        from distributed import get_worker

        node = lambda: get_worker().address  # noqa: E731
        futures = [self.client.submit(probe, index, gate, node, pure=False) for index in range(count)]
        return self.client.gather(futures)

    def sum_of_squares(self, count):
        return self.client.submit(total, *self.client.map(square, range(count), pure=False)).result()


class Spark:
    def __init__(self):
        from pyspark import SparkContext

        self.context = SparkContext("local-cluster[2,1,1024]")
        self.close = self.context.stop

    def probes(self, count, gate):
        node = lambda: Path.cwd().name  # noqa: E731  an executor works in a folder named by its id
        return self.context.parallelize(range(count), count).map(lambda i: probe(i, gate, node)).collect()

    def sum_of_squares(self, count):
        squares = self.context.parallelize(range(count), count).map(lambda number: (0, square(number)))
        return squares.groupByKey(1).map(lambda pair: total(*pair[1])).collect()[0]


def start(count, gate):
    batches.append(threads.submit(engine.probes, count, gate))
    return len(batches) - 1


def result(batch):
    return batches[batch].result()


def sum_of_squares(count):
    return engine.sum_of_squares(count)


if __name__ == "__main__":
    engine = {"ray": Ray, "dask": Dask, "spark": Spark}[sys.argv[1]]()
    batches, threads = [], ThreadPoolExecutor(4)
    try:
        serve(globals())
    finally:
        engine.close()
