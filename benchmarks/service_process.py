"""A real `makespan serve` for a benchmark to talk to."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import psutil

from makespan.model.job import Endpoint, parse_address


@contextlib.contextmanager
def running_service(*arguments: str) -> Iterator[tuple[Endpoint, psutil.Process]]:
    """On a free loopback port, with no history."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MAKESPAN_")}
    command = [sys.executable, "-m", "makespan", "serve", "--port", "0", *arguments]
    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, env={**inherited, "MAKESPAN_HOME": home}, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            if not (banner := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"the service did not start:\n{log.read()}")
            yield Endpoint(*parse_address(banner.split()[-1])), psutil.Process(process.pid)
        finally:
            process.kill()


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
