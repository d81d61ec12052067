"""Runs count_primes.py on a local two-node Ray cluster: on stock Ray, then twice under makespan."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.guard import guard_engines
from benchmarks.ray_cluster import local_cluster
from makespan.model.home import home_folder

SCRIPT = str(Path(__file__).with_name("count_primes.py"))
OURS = [sys.executable, "-m", "makespan", "run"]

runs_home = str(home_folder())  # before the guard moves it: the runs are for you to explore
guard_engines()
print("Starting two Ray nodes of one CPU each...", flush=True)
with local_cluster(nodes=2, cpus=1) as cluster:
    env = {**os.environ, "RAY_ADDRESS": cluster.address, "MAKESPAN_HOME": runs_home}
    for title, launcher in [
        ("python count_primes.py", [sys.executable]),
        ("makespan run count_primes.py", OURS),
        ("makespan run count_primes.py, now that history knows the slow range", OURS),
    ]:
        print(f"\n$ {title}", flush=True)
        subprocess.run([*launcher, SCRIPT], env=env, check=True)
print(f"\nExplore the last run with: {Path(sys.executable).with_name('makespan')} ui")
