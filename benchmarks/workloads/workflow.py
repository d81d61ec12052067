"""Sleeps. workflow.py FILE [BOUND_SECONDS]: a recorded WfFormat workflow, scaled to a lower bound."""

import graphlib
import json
import sys
import time
from pathlib import Path

import ray
from common import join_warm_cluster, timed


@ray.remote
def stage(name, duration_s, *inputs):
    time.sleep(duration_s)


recorded = json.loads(Path(sys.argv[1]).read_bytes())["workflow"]
inputs = {task["id"]: task["parents"] for task in recorded["specification"]["tasks"]}
runtimes_s = {task["id"]: task["runtimeInSeconds"] for task in recorded["execution"]["tasks"]}
ends_s = {}
for name in graphlib.TopologicalSorter(inputs).static_order():
    ends_s[name] = runtimes_s[name] + max((ends_s[each] for each in inputs[name]), default=0)
bound_s = float(sys.argv[2]) if sys.argv[2:] else 5.0
scale = bound_s / max(sum(runtimes_s.values()) / join_warm_cluster(), *ends_s.values())
refs = {}


def submit(name):
    if name not in refs:
        refs[name] = stage.remote(name, runtimes_s[name] * scale, *map(submit, inputs[name]))
    return refs[name]


with timed(bound=bound_s):
    ray.get([submit(name) for name in inputs])
