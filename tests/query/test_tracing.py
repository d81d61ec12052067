"""Traces of queries in one process: counters, logs, and unchanged programs."""

import io
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
import structlog
from polars import col as c
from polars.testing import assert_frame_equal

from makespan.query import LocalEngine, StreamingOptions, profile
from tests.query.support import SerialEngine, recording
from tests.support.programs import run_script, write_script

ROOT = Path(__file__).parents[2]
ROWS = pl.select(a=pl.int_range(1000)).with_columns(k=c.a % 10)
QUERY = ROWS.lazy().filter(c.a >= 100).group_by("k").agg(c.a.sum()).sort("k")


def test_profile_counts_equal_independent_counts(tmp_path):
    ROWS.write_parquet(tmp_path / "rows.parquet", row_group_size=100)
    scan = pl.scan_parquet(tmp_path / "rows.parquet").filter(c.a >= 100)
    pairs = pl.LazyFrame({"k": [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0]})
    query = scan.join(pairs, on="k").filter(c.a.rank("ordinal") > 40).group_by("k").len().sort("k")
    result, timings = profile(query)
    assert_frame_equal(result, query.collect())
    nodes = {node["type"]: node for node in timings.iter_rows(named=True)}
    counts = {
        kind: (nodes[kind]["rows_in"], nodes[kind]["rows_out"])
        for kind in ("Scan", "Join", "Filter", "GroupBy")
    }
    assert counts == {"Scan": (None, 900), "Join": (911, 990), "Filter": (990, 950), "GroupBy": (950, 10)}
    assert nodes["Scan"]["io_bytes"] > 0 and nodes["Scan"]["chunks"] >= 9 and nodes["Join"]["busy_ns"] > 0
    assert nodes["Join"]["start_ns"] is None and nodes["Join"]["bytes_out"] is None
    assert (nodes["Sink"]["bytes_out"], nodes["Sink"]["sampled"]) == (result.estimated_size(), False)


def test_a_subplan_that_is_read_twice_is_counted_once():
    shared = ROWS.lazy().filter(c.a < 30).cache()
    timings = profile(pl.concat([shared, shared.select(-c.a, "k")]))[1]
    assert timings.filter(c.type == "Filter")["rows_out"].to_list() == [30]
    assert timings.filter(c.type == "Union").select("rows_in", "rows_out").rows() == [(60, 60)]


def test_detail_is_marked_as_sampled_and_estimated():
    timings = profile(QUERY, detail=True)[1]
    (node,) = timings.filter(c.type == "Filter").iter_rows(named=True)
    assert node["sampled"] and 0 <= node["start_ns"] <= node["finish_ns"] <= timings["finish_ns"][0]
    assert node["bytes_estimated"] and node["bytes_out"] == 900 * 16


def test_a_failed_query_is_recorded_and_still_raises():
    with recording() as records, pytest.raises(pl.exceptions.InvalidOperationError):
        ROWS.lazy().select(c.a.cast(pl.Int8)).collect(engine=LocalEngine())
    assert records.tables["queries"][0].error.startswith("InvalidOperationError")


@pytest.mark.parametrize("engine", [LocalEngine, SerialEngine])
def test_a_plan_that_polars_cannot_describe_still_runs(engine):
    forever = pl.lit(2**31 - 1, pl.Int32).cast(pl.Date)
    with recording() as records:
        assert_frame_equal(ROWS.lazy().filter(c.a.cast(pl.Date) < forever).collect(engine=engine()), ROWS)
    assert [(query.result_rows, query.error) for query in records.tables["queries"]] == [(1000, None)]


@pytest.fixture
def logged():
    stream = io.StringIO()
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, structlog.processors.JSONRenderer()],
        logger_factory=structlog.PrintLoggerFactory(stream),
    )
    yield lambda: [json.loads(line) for line in stream.getvalue().splitlines()]
    structlog.reset_defaults()


def test_logs_have_three_scopes_and_the_users_context(logged, monkeypatch):
    monkeypatch.setenv("MAKESPAN_LOG_TRACES", "1")
    with structlog.contextvars.bound_contextvars(report="daily"):
        QUERY.collect(engine=SerialEngine(2))
    events = logged()
    assert {(event["scope"], event["event"], event["report"]) for event in events} == {
        ("plan", "Query Plan", "daily"),
        ("actor", "Streaming Actor", "daily"),
        ("evaluate_ir_node", "Execute IR", "daily"),
    }
    assert len({event["cudf_polars_query_id"] for event in events}) == 1
    assert {event["rank"] for event in events} == {0, 1}
    nodes = events[0]["plan"]["nodes"]
    assert all(nodes[str(event["actor_ir_id"])]["type"] == event["actor_ir_type"] for event in events[1:])
    assert all(child in nodes for node in nodes.values() for child in node["children"])
    for event in (event for event in events if event["scope"] == "evaluate_ir_node"):
        assert event["overhead_duration"] >= 0
        assert (event["total_bytes_output"] is not None) == (event["timing"] == "exact")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"CUDF_POLARS_LOG_TRACES": "yes"}, {"frames", "host"}),
        ({"CUDF_POLARS_LOG_TRACES": "1", "MAKESPAN_LOG_TRACES": "0"}, None),
        ({"MAKESPAN_LOG_TRACES": "1", "CUDF_POLARS_LOG_TRACES_MEMORY": "0"}, {"frames"}),
        ({"MAKESPAN_LOG_TRACES": "1", "MAKESPAN_LOG_TRACES_DATAFRAMES": "0"}, {"host"}),
        ({"MAKESPAN_LOG_TRACES_MEMORY": "1"}, None),
    ],
)
def test_switches(logged, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    QUERY.collect(engine=LocalEngine())
    families = {name.split("_")[0] for event in logged() for name in event} & {
        "frames",
        "host",
        "rmm",
        "nvml",
    }
    assert (families if logged() else None) == expected


@pytest.mark.parametrize(
    "options", [{"nranks": 0}, {"nranks": 1.5}, {"broadcast_rows": -1}, {"statistics": "no"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        StreamingOptions(**options)


def test_an_unchanged_script_has_its_lazy_queries_recorded_on_the_engine_it_chose(tmp_path):
    source = """
        import sys
        assert not {"polars", "structlog"} & set(sys.modules)
        import makespan, polars as pl
        rows = pl.DataFrame({"a": range(100)}).filter(pl.col("a") < 50).lazy()
        with makespan.span("outer"):
            print(rows.filter(pl.col("a") > 44).collect()["a"].to_list())
        print(rows.head(3).collect(engine="in-memory").height)
        print([frame.height for frame in pl.collect_all([rows, rows.head(1)])])
        rows.sink_csv("out.csv")
    """
    job = run_script(write_script(tmp_path, source))
    assert job.stdout == "[45, 46, 47, 48, 49]\n3\n[50, 1]\n" and not job.warnings
    queries = job.rows(
        "SELECT q.name, result_rows, note, outer_span.name AS around FROM queries q "
        "JOIN spans s USING (span) "
        "LEFT JOIN spans outer_span ON outer_span.span = s.parent_span ORDER BY q.start_ns"
    )
    assert [tuple(query.values()) for query in queries] == [
        ("job.py:7", 5, None, "outer"),
        ("job.py:8", 3, "Polars' in-memory engine keeps no counters", None),
        ("job.py:9", 51, None, None),
        ("job.py:10", 50, None, None),
    ]
    assert len(job.report()["queries"]) == 4


def test_an_unchanged_script_gets_polars_warnings_at_its_own_lines(tmp_path):
    source = """
        import warnings, polars as pl
        rows = pl.LazyFrame({"a": [1]})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            rows.filter(pl.col("a") == None).collect()
            rows.filter(pl.col("a") == None).collect()
            pl.collect_all([rows.filter(pl.col("a") == None)])
        print([(item.filename == __file__, item.lineno) for item in caught])
    """
    script = write_script(tmp_path, source)
    assert run_script(script).stdout == "[(True, 6), (True, 7), (True, 8)]\n"


def test_when_the_self_test_fails_queries_run_untraced_with_one_warning(tmp_path):
    source = """
        import polars as pl
        del pl._plr.set_query_monitoring
        from makespan.query import profile
        from tests.query.support import SerialEngine
        rows = pl.LazyFrame({"a": [1, 2]})
        print(rows.collect().height, rows.collect(engine=SerialEngine()).height, profile(rows)[1].height)
    """
    job = run_script(write_script(tmp_path, source), env={"PYTHONPATH": str(ROOT)})
    assert job.stdout == "2 2 0\n" and len(job.warnings) == 1 and "untraced" in job.warnings[0]


def test_nvtx_ranges_surround_tasks_spans_queries_and_stages(tmp_path):
    source = """
        import contextlib, makespan, nvtx, polars as pl
        from makespan.adapters import process
        from tests.query.support import SerialEngine
        start_range, end_range = nvtx.start_range, nvtx.end_range
        nvtx.start_range = lambda name, domain: print(domain, name) or start_range(name, domain=domain)
        nvtx.end_range = lambda started: print("end") or end_range(started)
        rows = pl.LazyFrame({"a": [1]})
        (job,) = process._processes_by_job.values()
        task = job.begin("t", "fails")
        with contextlib.suppress(KeyError), job.running(task), makespan.span("load"):
            rows.collect()
            raise KeyError
        job.end(task)
        rows.collect(engine=SerialEngine(1))
    """
    job = run_script(write_script(tmp_path, source), env={"PYTHONPATH": str(ROOT)})
    assert job.stdout.splitlines() == [
        *("makespan fails", "makespan load", "makespan query job.py:12", "end", "end", "end"),
        *("makespan polars_stage_0 rank 0", "end"),
    ]


def test_the_manuals_examples_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "polars.md").read_text(), re.DOTALL)
    # Those that need a cluster have their like in cluster_job.py.
    local = [example for example in examples if not re.search("RayEngine|SPMDEngine", example)]
    assert len(local) >= 3
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(local)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "GroupBy" in done.stdout, done.stderr


def test_threads_each_get_the_counters_of_their_own_query():
    def rows_kept(limit):
        return profile(ROWS.lazy().filter(c.a < limit))[1].filter(c.type == "Filter")["rows_out"].item()

    with pl.Config(tbl_rows=1), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rows_kept, range(1, 101))) == list(range(1, 101))
    assert rows_kept(5) == 5
