"""Runs the Ray benchmarks, stock and ours interleaved, and writes results.json and results.svg."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.cases import OWN_WORKLOADS, Stage, all_cases
from benchmarks.guard import guard_engines
from benchmarks.ray_cluster import local_cluster
from benchmarks.results import bar_chart, describe, summarise


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the benchmarks whose names contain one of these")
    parser.add_argument(
        "--without", action="append", default=[], help="leave out those whose names contain it"
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--nodes", type=int, default=4, help="local nodes, of 2 CPUs and 2 logical GPUs each")
    parser.add_argument("--address", help="use this Ray cluster instead of a local one")
    parser.add_argument(
        "--workflow", type=Path, action="append", default=[], help="a WfFormat file to replay"
    )
    parser.add_argument("--workloads", type=Path, default=OWN_WORKLOADS, help="scripts that replace ours")
    parser.add_argument("--training", action="store_true", help="add Ray Train; needs the `training` extra")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    cases = all_cases([file.resolve() for file in options.workflow], options.nodes, options.training)
    chosen = [name for name in cases if not options.only or any(word in name for word in options.only)]
    chosen = [name for name in chosen if not any(word in name for word in options.without)]
    if not chosen or options.runs < 1:
        parser.error(f"nothing to run. The benchmarks are: {', '.join(cases)}")
    options.out.mkdir(parents=True, exist_ok=True)
    summaries = {}
    with contextlib.ExitStack() as stack:
        address = options.address
        if address is None:
            guard_engines()
            cluster = local_cluster(options.nodes, num_gpus=2, object_store_memory=1 << 30)
            address = stack.enter_context(cluster).address
        stage = Stage(address, options.workloads.resolve())
        for number, name in enumerate(chosen, 1):
            rounds = []
            for run in range(options.runs):
                print(f"[{number}/{len(chosen)}] {name}, round {run + 1} of {options.runs}", file=sys.stderr)
                with tempfile.TemporaryDirectory() as home:  # each round starts without history
                    rounds.append(cases[name](stage, Path(home)))
            summaries[name] = summarise(rounds)
            print(name, *describe(summaries[name]), sep="\n", flush=True)
            (options.out / "results.json").write_text(json.dumps(summaries, indent=1) + "\n")
            (options.out / "results.svg").write_text(bar_chart(summaries))


main()
