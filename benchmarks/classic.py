"""Classic SCHEDULE requests a second, one at a time as a raylet sends them, with 4 and 10,000 nodes."""

import argparse
import json
import random
import socket
import statistics
import sys
import time

from benchmarks.service_process import running_service
from makespan.model.job import Endpoint
from makespan.protocol import classic

# What each request asks for. Only the last node has a GPU.
SHAPES = {
    "equal": lambda chance: {"CPU": 1},
    "varied": lambda chance: {"CPU": chance.randint(1, 4), "memory": chance.uniform(1, 2**33)},
    "one_node_fits": lambda chance: {"CPU": 1, "GPU": 1},
    "no_node_fits": lambda chance: {"CPU": chance.uniform(100, 200)},
}


def measure(endpoint: Endpoint, nodes: int, requests: int) -> dict[str, float]:
    with socket.create_connection((endpoint.host, endpoint.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def exchange(request: bytes) -> bytes:
            connection.sendall(request)
            return connection.recv(64)

        for node in range(nodes):
            available = {"CPU": 8, "memory": 2**34 + node, f"node:{node}": 1, "GPU": int(node == nodes - 1)}
            assert exchange(classic.encode(classic.AddNode(node, available))) == classic.DONE
        rates = {}
        for shape, resources in SHAPES.items():
            chance = random.Random(0)
            encoded = [classic.encode(classic.Schedule(resources(chance))) for _ in range(requests)]
            start_s = time.perf_counter()
            replies = [exchange(request) for request in encoded]
            rates[shape] = requests / (time.perf_counter() - start_s)
            assert replies.count(classic.REFUSED) == (requests if shape == "no_node_fits" else 0)
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--requests", type=int, default=10_000)
    arguments = parser.parse_args()
    few, many = [], []
    with running_service() as (endpoint, _):
        for run in range(arguments.runs):
            print(f"run {run + 1} of {arguments.runs}", file=sys.stderr)
            few.append(measure(endpoint, 4, arguments.requests))
            many.append(measure(endpoint, arguments.nodes, arguments.requests))
    results = {}
    for shape in SHAPES:
        with_few, with_many = (statistics.median(run[shape] for run in runs) for runs in (few, many))
        results[shape] = {
            "per_s_with_4_nodes": round(with_few),
            f"per_s_with_{arguments.nodes}_nodes": round(with_many),
            "ratio": round(with_many / with_few, 3),
        }
    print(json.dumps({**vars(arguments), "shapes": results}, indent=2))


if __name__ == "__main__":
    main()
