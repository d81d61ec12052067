"""Decisions a second of the real service over TCP, with 1,000 nodes and a million queued tasks.

`draining` finishes each task as it is placed. `steady` also measures it and submits another, which is all
that an adapter reports of a task. Both are compared with stock Ray's rate of no-op tasks on this machine.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.guard import guard_engines
from benchmarks.service_process import cpu_seconds, running_service
from makespan.client import admin
from makespan.client.connect import open_connection, read_reply
from makespan.model.decisions import Placed
from makespan.model.events import Event, NodeUp, TaskFinished, TaskMeasured, TaskSubmitted
from makespan.model.job import ClientInfo, Endpoint
from makespan.protocol import native

CPUS_PER_NODE = 8
FUNCTIONS = 10
BATCH = 5_000
RAY_NO_OPS = """
import sys, time, ray
ray.init(address="local", include_dashboard=False, log_to_driver=False)
nothing = ray.remote(lambda: None)
ray.get([nothing.remote() for _ in range(1000)])
count = int(sys.argv[1])
start_s = time.perf_counter()
ray.get([nothing.remote() for _ in range(count)])
print(count / (time.perf_counter() - start_s))
"""


class InstantEngine:
    """A client whose tasks end as soon as they are placed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.connection, self._parser, _ = open_connection(endpoint, ClientInfo(job="j", cluster="c"), 600)
        self._numbers = itertools.count()
        self._placed: list[Placed] = []

    def send(self, events: list[Event]) -> None:
        self.connection.sendall(native.encode(native.Events(events)))

    def new_task(self) -> TaskSubmitted:
        number = next(self._numbers)
        task = f"{number:016x}"
        return TaskSubmitted(task, f"f{number % FUNCTIONS}", {"CPU": 1.0}, fingerprint=task)

    def read(self) -> None:
        reply = read_reply(self.connection, self._parser)
        if isinstance(reply, native.Decisions):
            self._placed += [each for each in reply.decisions if type(each) is Placed]

    def run(self, decisions: int, *, steady: bool) -> int:
        done = 0
        while done < decisions:
            while not self._placed:
                self.read()
            placed, self._placed = self._placed, []
            events: list[Event] = [TaskFinished(each.task, "ok", each.node, 100) for each in placed]
            if steady:
                for each in placed:
                    function = f"f{int(each.task, 16) % FUNCTIONS}"
                    events += (
                        TaskMeasured(each.task, function, each.task, 10**9, each.node),
                        self.new_task(),
                    )
            self.send(events)
            done += len(placed)
        return done


def measure_service(arguments: argparse.Namespace) -> dict[str, float]:
    with running_service("--policy", arguments.policy) as (endpoint, process):
        engine = InstantEngine(endpoint)
        with engine.connection:
            engine.send([NodeUp(f"node-{n}", {"CPU": CPUS_PER_NODE}) for n in range(arguments.nodes)])
            empty_bytes = process.memory_info().rss
            # With a margin, so that the queue is still as long when the last decision is counted.
            tasks = arguments.tasks + arguments.decisions + 3 * arguments.nodes * CPUS_PER_NODE
            start_s = time.perf_counter()
            for first in range(0, tasks, BATCH):
                engine.send([engine.new_task() for _ in range(min(BATCH, tasks - first))])
            while _count_tasks(endpoint) < tasks:
                time.sleep(0.1)
            results = {
                "submissions_per_s": tasks / (time.perf_counter() - start_s),
                "bytes_per_task": (process.memory_info().rss - empty_bytes) / tasks,
            }
            engine.run(
                arguments.nodes * CPUS_PER_NODE, steady=True
            )  # those were decided before the clock starts
            for phase in ("steady", "draining"):
                results |= _measure_phase(engine, process, phase, arguments.decisions)
            results["tasks_left"] = _count_tasks(endpoint)
            return results


def _measure_phase(
    engine: InstantEngine, process: psutil.Process, phase: str, decisions: int
) -> dict[str, float]:
    start_s, cpu_before_s = time.perf_counter(), cpu_seconds(process)
    done = engine.run(decisions, steady=phase == "steady")
    return {
        f"{phase}_decisions_per_s": done / (time.perf_counter() - start_s),
        f"{phase}_service_cpu_us_per_decision": (cpu_seconds(process) - cpu_before_s) / done * 1e6,
    }


def _count_tasks(endpoint: Endpoint) -> int:
    return sum(job.ready + job.running for cluster in admin.status(endpoint).clusters for job in cluster.jobs)


def measure_ray(tasks: int) -> float:
    command = [sys.executable, "-c", RAY_NO_OPS, str(tasks)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--nodes", type=int, default=1_000)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="queued throughout")
    parser.add_argument("--decisions", type=int, default=200_000, help="counted in each phase")
    parser.add_argument("--ray-tasks", type=int, default=10_000, help="0 leaves Ray out")
    parser.add_argument("--policy", default="critical-path")
    arguments = parser.parse_args()
    guard_engines()
    runs = []
    for number in range(1, arguments.runs + 1):
        print(f"run {number} of {arguments.runs}: the service", file=sys.stderr)
        runs.append(run := measure_service(arguments))
        if arguments.ray_tasks:
            print(f"run {number} of {arguments.runs}: stock Ray", file=sys.stderr)
            run["ray_tasks_per_s"] = measure_ray(arguments.ray_tasks)
            for phase in ("steady", "draining"):
                run[f"{phase}_times_ray"] = run[f"{phase}_decisions_per_s"] / run["ray_tasks_per_s"]
    medians = {name: round(statistics.median(run[name] for run in runs), 1) for name in runs[0]}
    print(json.dumps({**vars(arguments), **medians}, indent=2))


if __name__ == "__main__":
    main()
