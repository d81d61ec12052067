"""The error of `makespan whatif` against real reruns on half and twice the nodes, and under another policy.

Each prediction is made from one first run. Makespans include starting the job's workers. About 4 minutes.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.guard import guard_engines
from benchmarks.ray_cluster import local_cluster
from makespan import open_run
from makespan.sim.whatif import Predictor, Scenario

SCRIPT = Path(__file__).with_name("whatif_programs.py")
NODES, CPUS = 2, 2
# The policy that each program is recorded under, and the other.
POLICIES = {
    "long_tail": ("fifo", "critical-path"),
    "barriers": ("critical-path", "shortest-queue"),
    "tree": ("critical-path", "fifo"),
    "wait_loop": ("critical-path", "fifo"),
    "actor": ("critical-path", "fifo"),
    "nested": ("fifo", "critical-path"),
}


@contextlib.contextmanager
def used_cluster(nodes: int) -> Iterator[str]:
    """A cluster's first job finds workers ready, and later ones do not. All that are measured are later."""
    with local_cluster(nodes, CPUS) as cluster:
        subprocess.run([sys.executable, SCRIPT, cluster.address, "warm_up"], check=True, capture_output=True)
        yield cluster.address


def run_program(program: str, policy: str, address: str, home: Path) -> float:
    command = [sys.executable, "-m", "makespan", "run", "--policy", policy, "--out", home / "run"]
    environment = {**os.environ, "MAKESPAN_HOME": str(home)}
    done = subprocess.run(
        [*command, SCRIPT, address, program], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{program} failed:\n{done.stderr}")
    with open_run(home / "run") as run:
        return (run.finish_ns - run.start_ns) / 1e9


def compare(program: str, change: str, scenario: Scenario, address: str, folder: Path, runs: int) -> dict:
    first = folder / program / "first"
    with open_run(first / "run") as run:
        prediction = Predictor(run).predict(scenario)
    real_s = []
    for number in range(runs):
        # Each rerun has the history that the first run left, and no more.
        home = folder / program / f"{change}-{number}"
        shutil.copytree(first, home, ignore=shutil.ignore_patterns("run", "runs"))
        real_s.append(run_program(program, prediction.policy, address, home))
    row = {
        "program": program,
        "change": change,
        "nodes": prediction.nodes,
        "policy": prediction.policy,
        "recorded_s": prediction.recorded_makespan_s,
        "predicted_s": prediction.makespan_s,
        "real_s": real_s,
        "error": prediction.makespan_s / statistics.median(real_s) - 1,
    }
    print(
        f"{program}, {change}: {prediction.makespan_s:.2f} s predicted, {row['error']:+.1%}", file=sys.stderr
    )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1, help="real reruns of each change; their median counts")
    parser.add_argument("--programs", nargs="+", choices=list(POLICIES), default=list(POLICIES))
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the runs")
    arguments = parser.parse_args()
    scratch = guard_engines()
    folder = (arguments.keep or scratch / "whatif").absolute()
    rows = []
    with used_cluster(NODES) as address:
        for program in arguments.programs:
            recorded, other = POLICIES[program]
            run_program(program, recorded, address, folder / program / "first")
            scenario = Scenario(policy=other)
            rows.append(compare(program, "policy", scenario, address, folder, arguments.runs))
    for change, nodes in (("half", NODES // 2), ("twice", NODES * 2)):
        with used_cluster(nodes) as address:
            for program in arguments.programs:
                scenario = Scenario(nodes=nodes)
                rows.append(compare(program, change, scenario, address, folder, arguments.runs))
    errors = [abs(row["error"]) for row in rows]
    summary = {"mean_error": statistics.mean(errors), "worst_error": max(errors)}
    print(json.dumps({**summary, "predictions": rows}, indent=2))


if __name__ == "__main__":
    main()
