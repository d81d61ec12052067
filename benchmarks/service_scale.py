"""Decisions a second of the real service over TCP, with 1,000 nodes and a million queued tasks.

A client ends each task as soon as it is placed. It reports `short_tasks` as no-ops, which the service sends
ahead, and `long_tasks` as taking a second, so that each waits for a free slot. In the `steady` phase it also
measures each task and submits another, which is all that an adapter reports. `draining` only finishes them.
Each rate is compared with stock Ray's rate of no-op tasks on this machine.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.guard import guard_engines
from benchmarks.service_process import cpu_seconds, running_service
from makespan.client.connect import open_connection, read_reply
from makespan.model.decisions import Placed
from makespan.model.events import Event, NodeUp, TaskFinished, TaskMeasured, TaskSubmitted
from makespan.model.job import ClientInfo, Endpoint
from makespan.model.status import JobStatus
from makespan.protocol import native

CPUS_PER_NODE = 8
BATCH = 5_000
RUN_NS = {"short_tasks": 100_000, "long_tasks": 1_000_000_000}
PHASES = ("steady", "draining")
# Tasks for each slot, until the service knows their length and has filled the nodes' backlogs.
WARM_UP_PASSES = 3
REPLY_TIMEOUT_S = 60
RAY_TIMEOUT_S = 60
RAY_NO_OPS = """
import sys, time, ray
ray.init(address="local", include_dashboard=False, log_to_driver=False, object_store_memory=200 << 20)
nothing = ray.remote(lambda: None)
ray.get([nothing.remote() for _ in range(1000)])
count = int(sys.argv[1])
start_s = time.perf_counter()
ray.get([nothing.remote() for _ in range(count)])
print("tasks_per_s", count / (time.perf_counter() - start_s), flush=True)
"""

Figures = dict[str, float]


class InstantEngine:
    """A client whose tasks end as soon as they are placed."""

    def __init__(self, endpoint: Endpoint, run_ns: int, job: str = "job") -> None:
        client = ClientInfo(job=job, cluster=job)
        self._job = job
        self.connection, self._parser, _ = open_connection(endpoint, client, REPLY_TIMEOUT_S)
        self.decisions = self.sent_ahead = 0
        self._run_ns = run_ns
        self._numbers = itertools.count()
        self._placed: list[Placed] = []

    def send(self, events: list[Event]) -> None:
        self.connection.sendall(native.encode(native.Events(events)))

    def submit(self, tasks: int) -> None:
        for first in range(0, tasks, BATCH):
            self.send([self._new_task() for _ in range(min(BATCH, tasks - first))])

    def settle(self) -> JobStatus:
        """Wait until the service has taken in every event, and its decisions on them have arrived."""
        for _ in range(2):  # the first answer may overtake the round
            self.connection.sendall(native.encode(native.AskStatus()))
            while not isinstance(reply := self._read(), native.StatusIs):
                pass
        return next(each for each in reply.status.clusters if each.cluster == self._job).jobs[0]

    def finish(self, tasks: int, *, steady: bool) -> None:
        while tasks:
            while not self._placed:
                self._read()
            placed = self._placed[: min(BATCH, tasks)]
            del self._placed[: len(placed)]
            events: list[Event] = [TaskFinished(each.task, "ok", each.node) for each in placed]
            if steady:
                for each in placed:
                    events += (
                        TaskMeasured(each.task, "f", each.task, self._run_ns, each.node),
                        self._new_task(),
                    )
            self.send(events)
            tasks -= len(placed)

    def _new_task(self) -> TaskSubmitted:
        task = f"{self._job}-{next(self._numbers):012x}"
        return TaskSubmitted(task, "f", {"CPU": 1.0}, fingerprint=task)

    def _read(self) -> native.Reply:
        reply = read_reply(self.connection, self._parser)
        if isinstance(reply, native.Decisions):
            placed = [each for each in reply.decisions if type(each) is Placed]
            self.decisions += len(placed)
            self.sent_ahead += sum(each.ahead for each in placed)
            self._placed += placed
        return reply


def measure_service(arguments: argparse.Namespace, run_ns: int) -> Figures:
    with running_service("--policy", arguments.policy) as (endpoint, process):
        engine = InstantEngine(endpoint, run_ns)
        with engine.connection:
            engine.send([NodeUp(f"node-{n}", {"CPU": CPUS_PER_NODE}) for n in range(arguments.nodes)])
            engine.settle()
            empty_bytes = process.memory_info().rss
            tasks = arguments.tasks
            start_s = time.perf_counter()
            engine.submit(tasks)
            engine.settle()
            figures = {
                "submissions_per_s": tasks / (time.perf_counter() - start_s),
                "bytes_per_task": (process.memory_info().rss - empty_bytes) / tasks,
            }
            for _ in range(WARM_UP_PASSES):
                engine.finish(arguments.nodes * CPUS_PER_NODE, steady=True)
                engine.settle()
            for phase in PHASES:
                # A margin for those that end or go ahead, so that the queue is still as long afterwards.
                engine.submit(tasks + 2 * arguments.decisions - engine.settle().ready)
                measured = _measure_phase(engine, process, phase, arguments.decisions)
                figures |= {f"{phase}_{name}": value for name, value in measured.items()}
            return figures


def _measure_phase(engine: InstantEngine, process: psutil.Process, phase: str, tasks: int) -> Figures:
    """From rest to rest, so that only decisions made within the time are counted."""
    engine.settle()
    engine.decisions = engine.sent_ahead = 0
    start_s, cpu_before_s = time.perf_counter(), cpu_seconds(process)
    engine.finish(tasks, steady=phase == "steady")
    job = engine.settle()
    counted = min(engine.decisions, tasks)  # a backlog that only grew has not cost its tasks' ends yet
    return {
        "decisions_per_s": counted / (time.perf_counter() - start_s),
        "decisions": engine.decisions,
        "sent_ahead": engine.sent_ahead,
        "service_cpu_us_per_decision": (cpu_seconds(process) - cpu_before_s) / max(1, counted) * 1e6,
        "queued_at_end": job.ready,
    }


def measure_ray(tasks: int) -> Figures:
    command = [sys.executable, "-c", RAY_NO_OPS, str(tasks)]
    words = subprocess.check_output(command, text=True, timeout=RAY_TIMEOUT_S).split()
    return {"no_op_tasks_per_s": float(words[words.index("tasks_per_s") + 1])}  # Ray may print too


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1_000)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="queued throughout")
    parser.add_argument("--decisions", type=int, default=200_000, help="tasks finished in each phase")
    parser.add_argument("--ray-tasks", type=int, default=10_000, help="0 leaves Ray out")
    parser.add_argument("--policy", default="critical-path")
    arguments = parser.parse_args()
    guard_engines()
    parts = {kind: functools.partial(measure_service, arguments, ns) for kind, ns in RUN_NS.items()}
    if arguments.ray_tasks:
        parts["stock_ray"] = functools.partial(measure_ray, arguments.ray_tasks)
    runs: dict[str, list[Figures]] = {part: [] for part in parts}
    for number in range(1, arguments.runs + 1):
        for part, measure in parts.items():
            print(f"run {number} of {arguments.runs}: {part}", file=sys.stderr)
            runs[part].append(measure())
            print(f"  {_medians(runs[part][-1:])}", file=sys.stderr)
    results = {part: _medians(each) for part, each in runs.items()}
    if ray := results.get("stock_ray"):
        for kind, phase in itertools.product(RUN_NS, PHASES):
            ratio = results[kind][f"{phase}_decisions_per_s"] / ray["no_op_tasks_per_s"]
            results[kind][f"{phase}_times_ray"] = round(ratio, 1)
    print(json.dumps(vars(arguments) | results, indent=2))


def _medians(runs: list[Figures]) -> Figures:
    return {name: round(statistics.median(run[name] for run in runs), 1) for name in runs[0]}


if __name__ == "__main__":
    main()
