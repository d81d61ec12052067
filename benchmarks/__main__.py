"""Runs the Ray benchmarks, stock and ours interleaved, and writes results.json and results.svg."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks.cases import OWN_WORKLOADS, Case, Stage, all_cases
from benchmarks.guard import guard_engines
from benchmarks.ray_cluster import local_cluster
from benchmarks.results import Summary, bar_chart, describe, summarise


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the benchmarks whose names contain one of these")
    parser.add_argument(
        "--without", action="append", default=[], help="leave out those whose names contain it"
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument(
        "--nodes",
        type=int,
        nargs="+",
        default=[4],
        help="sizes of local clusters; a node has 2 CPUs and 2 GPUs",
    )
    parser.add_argument(
        "--address", help="use this Ray cluster instead of a local one; give its size as --nodes"
    )
    parser.add_argument(
        "--workflow", type=Path, action="append", default=[], help="a WfFormat file to replay"
    )
    parser.add_argument("--workloads", type=Path, default=OWN_WORKLOADS, help="scripts that replace ours")
    parser.add_argument("--training", action="store_true", help="add Ray Train; needs the `training` extra")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    if options.runs < 1 or min(options.nodes) < 1:
        parser.error("--runs and --nodes must be at least 1")
    if options.address is None:
        guard_engines()
    options.out.mkdir(parents=True, exist_ok=True)
    setting = {"ray": version("ray"), "makespan": version("makespan"), "cores": os.cpu_count()}
    summaries = {}
    for nodes in options.nodes:
        cases = all_cases([file.resolve() for file in options.workflow], nodes, options.training)
        chosen = [name for name in cases if not options.only or any(word in name for word in options.only)]
        chosen = [name for name in chosen if not any(word in name for word in options.without)]
        if not chosen:
            parser.error(f"nothing to run. The benchmarks are: {', '.join(cases)}")
        with contextlib.ExitStack() as stack:
            cluster = local_cluster(nodes, num_gpus=2, object_store_memory=1 << 30)
            stage = Stage(
                options.address or stack.enter_context(cluster).address, options.workloads.resolve()
            )
            # A cluster's first job finds its workers started, which no contender may.
            stage.start(["uniform.py", 1, 0], None, options.out).figures()
            for number, name in enumerate(chosen, 1):
                title = f"{name}, {nodes} node{'s' * (nodes > 1)}"
                summaries[title] = measure(
                    cases[name], stage, options.runs, f"[{number}/{len(chosen)}] {title}"
                )
                print(title, *describe(summaries[title]), sep="\n", flush=True)
                results = json.dumps(setting | {"benchmarks": summaries}, indent=1)
                (options.out / "results.json").write_text(results + "\n")
                (options.out / "results.svg").write_text(bar_chart(summaries))


def measure(case: Case, stage: Stage, runs: int, label: str) -> Summary:
    rounds = []
    for run in range(runs):
        print(f"{label}, round {run + 1} of {runs}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as home:  # each round starts without history
            rounds.append(case(dataclasses.replace(stage, stock_first=run % 2 == 0), Path(home)))
    return summarise(rounds)


main()
