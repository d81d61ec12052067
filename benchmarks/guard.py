"""Keeps engines that a benchmark or example starts on this machine, and out of the user's home folder."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def guard_engines() -> Path:
    """Call before importing an engine. Returns a scratch folder, which is also HOME from now on."""
    home = Path(tempfile.mkdtemp(prefix="makespan-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, Ray's head asks cloud metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(home),
        MAKESPAN_HOME=str(home / "makespan"),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds Ray to loopback
        SPARK_LOCAL_IP="127.0.0.1",
    )
    return home
