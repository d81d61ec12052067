"""How the time and memory of `makespan report` grow with ten times the tasks."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPES = ("stages", "chain")
WRITE = """
import sys
from makespan.trace.synthetic import write_synthetic_run
write_synthetic_run(sys.argv[1], int(sys.argv[2]), sys.argv[3])
"""


def measure(arguments: list[str]) -> tuple[dict[str, float], bytes]:
    """Run Python in a process of its own, so that its peak memory is its alone."""
    started_s = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} exited with {process.returncode}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = {"wall_s": time.perf_counter() - started_s, "cpu_s": usage.ru_utime + usage.ru_stime}
    return figures | {"peak_mb": peak_bytes / 1e6}, output


def measure_shape(home: Path, shape: str, sizes: tuple[int, int], runs: int) -> dict[str, object]:
    writing = {}
    for tasks in sizes:
        print(f"{shape}: writing and sealing {tasks:,} tasks", file=sys.stderr)
        writing[tasks], _ = measure(["-c", WRITE, str(home / f"{shape}-{tasks}"), str(tasks), shape])
    samples: dict[int, list[dict[str, float]]] = {tasks: [] for tasks in sizes}
    for number in range(runs):
        for tasks in sizes:
            print(f"{shape}: report {number + 1} of {runs} on {tasks:,} tasks", file=sys.stderr)
            figures, output = measure(["-m", "makespan", "report", str(home / f"{shape}-{tasks}"), "--json"])
            assert json.loads(output)["tasks"] == tasks
            samples[tasks].append(figures)
    report = {
        tasks: {
            "wall_s": statistics.median(sample["wall_s"] for sample in each),
            "cpu_s": statistics.median(sample["cpu_s"] for sample in each),
            "peak_mb": max(sample["peak_mb"] for sample in each),
        }
        for tasks, each in samples.items()
    }
    ratio = report[sizes[1]]["wall_s"] / report[sizes[0]]["wall_s"]
    return {"report": report, "time_ratio": ratio, "write_and_seal": writing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="in the larger run")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    options = parser.parse_args()
    sizes = (options.tasks // 10, options.tasks)
    with tempfile.TemporaryDirectory() as home:
        os.environ["MAKESPAN_HOME"] = home
        results = {
            shape: measure_shape(Path(home), shape, sizes, options.runs) for shape in options.shape or SHAPES
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
