"""The scheduling core alone, at scale: decisions a second, bytes a queued task, and classic choices."""

import argparse
import gc
import json
import statistics
import sys
import time
from collections import deque

import psutil

from makespan.core import NodeChooser, Scheduler
from makespan.model.decisions import Placed
from makespan.model.events import NodeUp, TaskFinished, TaskSubmitted
from makespan.model.job import ClientInfo
from makespan.policies import DEFAULT_POLICY, load_policy

BATCH = 500
CPUS_PER_NODE = 8
MS = 1_000_000


def measure_core(policy: str, nodes: int, tasks: int, decisions: int, step_ns: int) -> dict[str, float]:
    """Fills the queue, then finishes a batch of tasks every `step_ns` and times their replacement."""
    scheduler = Scheduler(load_policy(policy))
    scheduler.connect(0, ClientInfo(job="job", cluster="cluster"), 0)
    scheduler.apply(0, [NodeUp(f"node-{index}", {"CPU": CPUS_PER_NODE}) for index in range(nodes)], 0)
    running: deque[Placed] = deque()
    gc.collect()
    bytes_before, started_s = psutil.Process().memory_info().rss, time.process_time()
    for first in range(0, tasks, BATCH):
        indexes = range(first, min(first + BATCH, tasks))
        batch = [TaskSubmitted(f"{i:032x}", "job.work", {"CPU": 1.0}, (), f"{i:016x}") for i in indexes]
        scheduler.apply(0, batch, 0)
        running.extend(scheduler.decide(0).get(0, ()))
    submit_s = time.process_time() - started_s
    bytes_per_task = (psutil.Process().memory_info().rss - bytes_before) / tasks

    now_ns, placed_before, started_s = 0, scheduler.counters.placed, time.process_time()
    while running and scheduler.counters.placed - placed_before < decisions:
        now_ns += step_ns
        done = [running.popleft() for _ in range(min(BATCH, len(running)))]
        scheduler.apply(0, [TaskFinished(placed.task, "ok", placed.node) for placed in done], now_ns)
        running.extend(scheduler.decide(now_ns).get(0, ()))
    return {
        "submissions_per_s": tasks / submit_s,
        "decisions_per_s": (scheduler.counters.placed - placed_before) / (time.process_time() - started_s),
        "bytes_per_task": bytes_per_task,
    }


def measure_classic(policy: str, nodes: int, choices: int = 30_000) -> float:
    chooser = NodeChooser(load_policy(policy))
    for node in range(nodes):
        chooser.add(node, {"CPU": CPUS_PER_NODE})
    chooser.choose({"CPU": 1.0})
    started_s = time.process_time()
    for _ in range(choices):
        chooser.choose({"CPU": 1.0})
    return choices / (time.process_time() - started_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--decisions", type=int, default=200_000)
    parser.add_argument("--policy", default=DEFAULT_POLICY)
    options = parser.parse_args()
    size = (options.policy, options.nodes, options.tasks, options.decisions)
    runs = []
    for run in range(options.runs):
        print(f"run {run + 1} of {options.runs}: long tasks", file=sys.stderr)
        long = measure_core(*size, step_ns=100 * MS)
        print(f"run {run + 1} of {options.runs}: short tasks, sent ahead", file=sys.stderr)
        short = measure_core(*size, step_ns=MS // 10)
        gc.collect()
        few, many = (measure_classic(options.policy, nodes) for nodes in (4, 10_000))
        runs.append(
            long
            | {
                "short_task_decisions_per_s": short["decisions_per_s"],
                "classic_choices_per_s_4_nodes": few,
                "classic_choices_per_s_10000_nodes": many,
            }
        )
    figures = {name: round(statistics.median(run[name] for run in runs)) for name in runs[0]}
    # Later runs reuse the memory that the first one freed.
    figures["bytes_per_task"] = round(runs[0]["bytes_per_task"])
    print(json.dumps(vars(options) | figures | {"clock": "CPU time"}, indent=2))


if __name__ == "__main__":
    main()
