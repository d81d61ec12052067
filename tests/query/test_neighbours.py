"""Beside the releases that cudf-polars brings along. Each gets a folder of its own from the package index."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import run_script, write_script

pytestmark = pytest.mark.slow


def install(tmp_path, name, version=""):
    """Without a network, point TEST_LIBRARIES at a folder that holds one such folder for each name."""
    folder = Path(os.environ.get("TEST_LIBRARIES", tmp_path / "libraries")) / name
    if not folder.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", folder, name + version], check=True
        )
    return folder


def test_polars_1_44_runs_untraced_and_its_cudf_traces_are_recorded(tmp_path):
    source = """
        import polars as pl, structlog, time
        from makespan.query import LocalEngine, profile, record_traces
        structlog.configure(processors=[record_traces, structlog.processors.JSONRenderer()])
        rows = pl.LazyFrame({"a": [1, 2]})
        assert pl.__version__.startswith("1.44")
        assert rows.collect().height == rows.collect(engine=LocalEngine()).height == 2
        assert profile(rows)[0].height == 2
        now = time.monotonic_ns()
        log = structlog.get_logger()
        log.info("Execute IR", scope="evaluate_ir_node", type="Scan", start=now - 5, stop=now)
    """
    library = install(tmp_path, "polars", "==1.44.*")
    job = run_script(write_script(tmp_path, source), env={"PYTHONPATH": str(library)})
    assert len(job.warnings) == 1
    assert job.rows("SELECT type, busy_ns FROM query_evaluations") == [{"type": "Scan", "busy_ns": 5}]


def test_statistics_merge_as_those_of_rapidsmpf_do(tmp_path):
    source = """
        import random, site, sys
        site.addsitedir(sys.argv[1])
        from rapidsmpf.statistics import Statistics as Theirs
        from makespan.query import Statistics as Ours
        for seed in range(200):
            merged = []
            for kind in (Theirs, Ours):
                choices = random.Random(seed)
                ranks = [kind(enable=choices.random() < 0.8) for _ in range(choices.randint(1, 4))]
                for _ in range(choices.randint(0, 12)):
                    choices.choice(ranks).add_stat(choices.choice("abc"), choices.uniform(-1e9, 1e9))
                whole = kind.merge(ranks)
                stats = {name: whole.get_stat(name) for name in whole.list_stat_names()}
                merged.append((whole.enabled, stats))
            assert merged[0] == merged[1], merged
    """
    run_script(write_script(tmp_path, source), args=[install(tmp_path, "rapidsmpf-cu12")], stock=True)
