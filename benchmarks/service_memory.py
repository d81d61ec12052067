"""The memory of one service over many jobs, each with tasks and a cluster that it has not seen before."""

import argparse
import json
import sys

from benchmarks.service_process import running_service
from benchmarks.service_scale import CPUS_PER_NODE, RUN_NS, InstantEngine
from makespan.model.events import NodeUp

NODES, QUEUED = 100, 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--tasks", type=int, default=50_000, help="finished by each job")
    arguments = parser.parse_args()
    resident_mb = []
    with running_service() as (endpoint, process):
        for number in range(arguments.jobs):
            engine = InstantEngine(endpoint, RUN_NS["long_tasks"], f"job-{number}")
            with engine.connection:
                engine.send([NodeUp(f"node-{n}", {"CPU": CPUS_PER_NODE}) for n in range(NODES)])
                engine.submit(QUEUED)
                engine.finish(arguments.tasks, steady=True)
                engine.settle()
                resident_mb.append(round(process.memory_info().rss / 1e6, 1))
            print(f"job {number + 1} of {arguments.jobs}: {resident_mb[-1]} MB", file=sys.stderr)
    print(json.dumps(vars(arguments) | {"resident_mb": resident_mb}))


if __name__ == "__main__":
    main()
