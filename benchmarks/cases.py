"""The Ray benchmarks. Each plays one round: every contender once."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.ideal_schedule import ideal_seconds
from benchmarks.jobs import MAKESPAN, Job

OWN_WORKLOADS = Path(__file__).with_name("workloads")
Round = dict[str, dict]
"""Figures by contender."""


@dataclass(frozen=True)
class Stage:
    address: str
    workloads: Path
    stock_first: bool = True

    def play(self, command: Sequence[object], ours: dict[str, list[str]], home: Path) -> Round:
        """Stock Ray, and `makespan run` with each list of options in turn."""
        contenders = {"stock": None} | ours
        order = contenders if self.stock_first else [*ours, "stock"]
        played = {name: self.start(command, contenders[name], home).figures() for name in order}
        return {name: played[name] for name in contenders}

    def start(self, command: Sequence[object], options: Sequence[str] | None, home: Path, **env: str) -> Job:
        script = self.workloads / str(command[0])
        command = [script if script.exists() else OWN_WORKLOADS / script.name, *command[1:]]
        return Job(command, options, {"RAY_ADDRESS": self.address, "MAKESPAN_HOME": str(home), **env})


Case = Callable[[Stage, Path], Round]


def against_stock(*command: object, again: bool = False, observe: bool = False) -> Case:
    def play(stage: Stage, home: Path) -> Round:
        contenders: dict[str, list[str]] = {"first run": []}
        if again:
            contenders["second run"] = []
        if observe:
            contenders["observe"] = ["--observe"]
        return stage.play(command, contenders, home)

    return play


def workflow(file: Path) -> Case:
    def play(stage: Stage, home: Path) -> Round:
        command = ("workflow.py", file)
        played = against_stock(*command)(stage, home)
        second = stage.start(command, [], home).figures("(SELECT sum(cpus) FROM nodes) AS cpus")
        ideal_s = ideal_seconds(file, second["bound"], second.pop("cpus"))
        return played | {"second run": second | {"ideal_seconds": ideal_s}}

    return play


def ten_times(count: int) -> Case:
    """No-ops, and ten times as many. `recorded` leaves out those that warm the cluster up."""

    def play(stage: Stage, home: Path) -> Round:
        complete = "count(finish_ns) FILTER (function = (SELECT mode(function) FROM tasks)) AS recorded"
        lost = "(SELECT coalesce(sum(count), 0) FROM losses) AS lost"
        return {
            f"{tasks:,} tasks": stage.start(["uniform.py", tasks, 0], [], home).figures(f"{complete}, {lost}")
            for tasks in (count, 10 * count)
        }

    return play


def with_history(
    command: Sequence[object], earlier: Sequence[object], label: str, **earlier_env: str
) -> Case:
    def play(stage: Stage, home: Path) -> Round:
        stage.start(earlier, [], home, **earlier_env).figures()
        return stage.play(command, {label: []}, home)

    return play


@contextlib.contextmanager
def _service(home: Path, config: str = "") -> Iterator[list[str]]:
    """Yields the options of `makespan run` that use it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (home / "service.toml").write_text(config)
    command = [*MAKESPAN, "serve", "--port", str(port), "--config", str(home / "service.toml")]
    env = {**os.environ, "MAKESPAN_HOME": str(home)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as service:
        try:
            if not (service.stdout and service.stdout.readline()):
                raise SystemExit("makespan serve did not start")
            yield ["--server", f"127.0.0.1:{port}"]
        finally:
            service.terminate()


def tenants(stage: Stage, home: Path) -> Round:
    played = {}
    with _service(home) as shared:
        for name, options in {"stock": None, "shared service": shared}.items():
            guest = stage.start(["tenant.py", 16, home / name, "guest"], options, home)
            guest.wait_for_line("WAITING")
            hog = stage.start(["tenant.py", 800, home / name, "hog"], options, home)
            hog_figures = hog.figures()
            played[name] = guest.figures() | {"hog_seconds": hog_figures["seconds"]}
    return played


def weighted_queues(stage: Stage, home: Path) -> Round:
    """The heavy queue's share of the CPU time while both jobs run."""
    played = {}
    with _service(home, "[queues.heavy]\nweight = 3\n[queues.light]\nweight = 1\n") as shared:
        for name, options in {"stock": None, "shared service": shared}.items():
            meeting = tempfile.mkdtemp(dir=home)
            jobs = [
                stage.start(["data_job.py", meeting, queue], options and [*options, "--queue", queue], home)
                for queue in ("heavy", "light")
            ]
            intervals = [job.figures()["intervals"] for job in jobs]
            from_s = max(min(began_s for began_s, _ in job) for job in intervals)
            until_s = min(max(began_s for began_s, _ in job) for job in intervals)
            heavy_s, light_s = (
                sum(max(min(ended_s, until_s) - max(began_s, from_s), 0) for began_s, ended_s in job)
                for job in intervals
            )
            played[name] = {"heavy_share": heavy_s / (heavy_s + light_s)}
    return played


def all_cases(workflows: Sequence[Path], nodes: int, with_training: bool) -> dict[str, Case]:
    cases = {
        "long_tail": against_stock("long_tail.py", again=True),
        **{f"workflow {file.stem}": workflow(file) for file in workflows},
        "reversed_history": with_history(
            ["misleading.py"], ["misleading.py"], "reversed history", BENCHMARK_REVERSED="1"
        ),
        "wait_loop": against_stock("wait_loop.py"),
        "uniform 400 0.1": against_stock("uniform.py", 400, 0.1),
        "uniform 2000 0.01": against_stock("uniform.py", 2000, 0.01, observe=True),
        "uniform 4000 0": against_stock("uniform.py", 4000, 0),
        "chain": against_stock("latency.py", "chain", 1000),
        "rounds": against_stock("latency.py", "rounds", 1000),
        "start_up": against_stock("start_up.py"),
        "ten_times": ten_times(20_000),
        "producers_first": against_stock("producers_first.py"),
        "wide_request": against_stock("wide_request.py"),
        "gpu_fractions": against_stock("gpu_fractions.py"),
        "tenants": tenants,
        "weighted_queues": weighted_queues,
        "monte_carlo_pi": against_stock("monte_carlo_pi.py", 1_000_000),
    }
    if with_training:
        cases["train_torch"] = against_stock("train_torch.py", nodes)
        cases["sixteen_torch_workers"] = against_stock("train_torch.py", 16)
        cases["train_xgboost"] = against_stock("train_xgboost.py", nodes)
    if workflows:
        cases["other_arguments"] = with_history(
            ["workflow.py", workflows[0]], ["workflow.py", workflows[-1], 3], "other arguments"
        )
    return cases
