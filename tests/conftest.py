"""Keeps every test away from the user's own files and from addresses outside this machine."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    home = Path(tempfile.mkdtemp(prefix="makespan-home-"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    # Without this file, Ray's head asks cloud metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for name in [name for name in os.environ if name.startswith(("MAKESPAN_", "OTEL_", "RAY_ADDRESS"))]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home),
        MAKESPAN_HOME=str(home / "makespan"),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds Ray to loopback
        SPARK_LOCAL_IP="127.0.0.1",
    )


@pytest.fixture(autouse=True)
def makespan_home(tmp_path, monkeypatch):
    """Each test has its own runs and history."""
    home = tmp_path / "makespan-home"
    monkeypatch.setenv("MAKESPAN_HOME", str(home))
    return home
