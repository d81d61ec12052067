"""What is partitioned, what is gathered and why, and what crosses between ranks."""

import os

import polars as pl
import pytest
from polars import col as c
from polars.testing import assert_frame_equal

from makespan.query import tasks
from tests.query import tpch
from tests.query.support import SerialEngine, recording

ROWS = pl.select(a=pl.int_range(600)).with_columns(k=c.a % 7, s=pl.format("text {}", c.a % 11))


def run(query, *, ordered=True, **options):
    with recording() as records:
        result = query.collect(engine=SerialEngine(**options))
    assert_frame_equal(result, query.collect(), check_row_order=ordered)
    return records


def actors(records, kind):
    nodes = {node.node for node in records.tables["query_nodes"] if node.type == kind}
    return [actor for actor in records.tables["query_actors"] if actor.node in nodes]


def test_one_parquet_file_is_split_by_row_group_and_keeps_its_row_index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.write_parquet("rows.parquet", row_group_size=100)
    records = run(pl.scan_parquet("rows.parquet", row_index_name="row", row_index_offset=5))
    assert [scan.rows_out for scan in actors(records, "Scan")] == [200, 200, 200]
    assert not run(pl.scan_parquet("rows.parquet", n_rows=250).filter(c.k == 1)).reasons()
    assert "relative paths" in run(pl.scan_parquet("rows.parquet", include_file_paths="file")).reasons()[0]


@pytest.mark.parametrize("files", [4, 40])
def test_hive_columns_have_the_type_that_all_paths_give_them(tmp_path, files):
    # The first ranks see only numbers, and the last a word.
    for position, value in enumerate([*range(files - 2), "word", "__HIVE_DEFAULT_PARTITION__"]):
        folder = tmp_path / "outer=1" / f"part={value}"
        folder.mkdir(parents=True)
        ROWS.slice(position, position % 3 * 10).write_parquet(folder / "0.parquet")
    for query in (pl.scan_parquet(tmp_path / "outer=1"), pl.scan_parquet(tmp_path).filter(c.part != "1")):
        records = run(query)
        assert not records.reasons() and len(actors(records, "Stage")) > 1


@pytest.mark.parametrize("kind", ["csv", "ipc", "ndjson"])
def test_other_formats_are_split_by_file(tmp_path, kind):
    for part in range(3):
        getattr(ROWS.slice(part * 200, 200), f"write_{kind}")(tmp_path / f"{part}.{kind}")
    scan = getattr(pl, f"scan_{kind}")
    assert [stage.rows_out for stage in actors(run(scan(tmp_path / "*")), "Stage")] == [200, 200, 200]
    run(scan(tmp_path / "*", include_file_paths="file", row_index_name="row", n_rows=450))
    assert not run(scan(tmp_path / "*").select(pl.len())).reasons()


def test_a_rank_reads_only_its_own_files(tmp_path):
    for part in range(60):
        ROWS.write_parquet(tmp_path / f"{part}.parquet")
    query = pl.scan_parquet(tmp_path)
    (whole,) = actors(run(query, nranks=1), "Scan")
    assert [scan.io_bytes < whole.io_bytes / 2 for scan in actors(run(query), "Scan")] == [True] * 3


def test_a_file_that_changes_under_a_query_is_an_error(tmp_path):
    class Meddling(SerialEngine):
        def _run(self, plan):
            ROWS.write_parquet(tmp_path / "a.parquet")
            return super()._run(plan)

    ROWS.write_parquet(tmp_path / "b.parquet", row_group_size=100)
    with pytest.raises(OSError, match=r"a\.parquet .* not what the query was planned with"):
        pl.scan_parquet(tmp_path).collect(engine=Meddling())


def test_a_rank_with_another_polars_refuses(monkeypatch):
    builds = iter(["here", "there", "there"])
    monkeypatch.setattr(tasks, "polars_build", lambda: next(builds))
    with pytest.raises(RuntimeError, match="same build"):
        ROWS.lazy().collect(engine=SerialEngine())


def test_a_group_by_moves_only_partial_aggregates():
    records = run(ROWS.lazy().group_by("k").agg(c.a.mean(), pl.len()), ordered=False)
    assert sum(shuffle.rows_out for shuffle in actors(records, "Shuffle")) == 3 * 7


@pytest.mark.parametrize("key", [c.a, c.k, c.b, (c.a % 2).alias("b")], ids=str)
def test_selectors_choose_the_columns_that_polars_chooses_beside_a_key(key):
    groups = ROWS.lazy().select("k", "a", b=c.a * 100).group_by(key)
    for chosen in (pl.first(), pl.nth(1), pl.last(), pl.all(), c("b", "k"), pl.selectors.numeric()):
        assert not run(groups.agg(chosen.sum().name.suffix("_sum")), ordered=False).reasons()


def test_rows_that_a_slice_leaves_out_cannot_fail_the_query():
    narrowed = ROWS.lazy().with_columns(c.a.cast(pl.UInt8))
    assert "its slice leaves out" in run(narrowed.head(3)).reasons()[0]
    with pytest.raises(pl.exceptions.InvalidOperationError):
        narrowed.head(500).collect(engine=SerialEngine())


def test_top_k_moves_only_each_ranks_best():
    records = run(ROWS.lazy().sort("a", descending=True).head(5))
    assert [gather.rows_out for gather in actors(records, "Gather")] == [15]


def test_a_sort_gives_each_rank_a_fair_range():
    records = run(ROWS.lazy().sort(c.a * 37 % 600))
    assert [180 < shuffle.rows_out < 220 for shuffle in actors(records, "Shuffle")] == [True] * 3


def test_a_small_side_is_broadcast_and_a_large_one_shuffled():
    query = ROWS.lazy().join(pl.LazyFrame({"k": range(7)}, schema={"k": pl.Int8}), on="k")
    assert "Shuffle" not in run(query, ordered=False).types()
    assert run(query, ordered=False, broadcast_rows=0).types().count("Shuffle") == 2


def test_join_validation_sees_duplicates_on_different_ranks():
    twice = pl.LazyFrame({"a": [1, 2, 3, 4, 5, 1]})
    with pytest.raises(pl.exceptions.ComputeError, match="validation"):
        twice.join(ROWS.lazy(), on="a", validate="1:1").collect(engine=SerialEngine())


def test_columns_and_filters_are_pushed_below_a_shuffle():
    query = ROWS.lazy().join(ROWS.lazy(), on="a").filter(c.k == 0).select("a", "k_right")
    records = run(query, ordered=False, broadcast_rows=0, detail=True)
    assert sum(shuffle.rows_out for shuffle in actors(records, "Shuffle")) == 86 + 600
    received = [item for item in records.tables["query_evaluations"] if item.type == "Receive"]
    assert {item.frames_out[0][1] for item in received} == {2}


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda q: q.with_columns(c.a.cum_sum()), "HStack: CumSum"),
        (lambda q: q.with_columns(c.a.max().over("k")), "HStack: Over"),
        (lambda q: q.with_row_index(), "RowIndex"),
        (lambda q: q.select(pl.lit(1)), "constants"),
        (lambda q: q.select(c("^none$"), pl.lit(1)), "constants"),
        (lambda q: q.with_columns(pl.Series("b", range(600))), "Series"),
        (lambda q: q.select(c.a.map_elements(hex, return_dtype=pl.String)), "Python function"),
        (lambda q: q.select(pl.format("2020-01-0{}", c.k + 1).str.to_date()), "date format"),
        (lambda q: q.join_asof(q, on="a"), "AsOf"),
        (lambda q: q.rolling("a", period="3i").agg(c.k.sum()), "windows"),
        (lambda q: pl.concat([q, q.select(b="a")], how="horizontal"), "by position"),
        (lambda q: q.sql("SELECT a FROM self"), "one process: a step of the kind SQL"),
        (lambda q: q.select(c.s.cast(pl.Categorical).to_physical()), "codes of categoricals"),
        (lambda q: q.with_columns(pl.Series("o", [os] * 600, dtype=pl.Object)).drop("o"), "one process"),
    ],
)
def test_what_is_not_known_to_be_safe_is_gathered_with_its_reason(step, reason):
    assert reason in run(step(ROWS.lazy())).reasons()[0]


def test_a_wrong_query_fails_in_polars_own_words():
    with pytest.raises(pl.exceptions.ColumnNotFoundError, match="missing"):
        ROWS.lazy().select("missing").collect(engine=SerialEngine())


def test_sinks_collect_all_and_engine_affinity_work(tmp_path):
    engine = SerialEngine(statistics=True)
    ROWS.lazy().sink_parquet(tmp_path / "out.parquet", engine=engine)
    with pl.Config(engine_affinity=engine):
        assert_frame_equal(pl.scan_parquet(tmp_path / "out.parquet").collect(), ROWS)
    assert engine.global_statistics().get_stat("stage-time")["count"] == 1
    assert [frame.height for frame in pl.collect_all([ROWS.lazy(), ROWS.lazy().head(2)], engine=engine)] == [
        600,
        2,
    ]


@pytest.mark.slow
def test_tpch_is_partitioned_throughout_with_either_kind_of_join(tmp_path):
    tpch.generate(tmp_path, 0.02)
    for broadcast_rows in (0, 500_000):
        assert not any(tpch.check(SerialEngine(broadcast_rows=broadcast_rows), tmp_path).values())
