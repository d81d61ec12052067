"""Whatever the plan and the data, ranks give what plain Polars gives."""

import os
import tempfile
from datetime import date
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, event, given, settings
from hypothesis import strategies as st
from polars import col as c
from polars.testing import assert_frame_equal

from tests.query.support import SerialEngine, recording

NAN = float("nan")
COLUMNS = {
    "i": (pl.Int32, [None, -1, 0, 1, 2]),
    "w": (pl.Int64, [None, 0, 1, 2, 2**40]),
    "u": (pl.UInt8, [None, 0, 1, 200]),
    "f": (pl.Float64, [None, NAN, -NAN, 0.0, -0.0, 1.0, 2.5, float("inf")]),
    "s": (pl.String, [None, "", "a", "b", "longer than a string view"]),
    "cat": (pl.Categorical(), [None, "b", "a", "z"]),
    "e": (pl.Enum(["z", "a"]), [None, "z", "a"]),
    "b": (pl.Boolean, [None, True, False]),
    "d": (pl.Date, [None, date(2020, 1, 1), date(1960, 5, 5)]),
    "m": (pl.Decimal(10, 2), [None, Decimal("1.50"), Decimal("-2.25")]),
    "l": (pl.List(pl.Int8), [None, [], [1], [1, None]]),
}
KEYS = st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=2, unique=True)
SCALAR_KEYS = st.lists(
    st.sampled_from([name for name in COLUMNS if name != "l"]), min_size=1, max_size=2, unique=True
)

# Each keeps the schema and gives a defined order, so that they can follow one another.
STEPS = [
    lambda q: q.filter(c.i > 0),
    lambda q: q.filter(c.s.is_in(["a", ""]) | c.f.is_nan()),
    lambda q: q.filter(pl.lit(False)),
    lambda q: q.filter(c.w >= c.w.mean()),
    lambda q: q.filter(c.s.is_first_distinct()),
    lambda q: q.filter(c.i.is_in(c.w.cast(pl.Int32, strict=False).implode())),
    lambda q: q.drop_nulls(["i", "s"]),
    lambda q: q.with_columns(w=c.w.fill_null(7) + c.i, s=pl.when(c.b).then(c.s).otherwise(pl.lit("x"))),
    lambda q: q.with_columns(c.w.cum_sum()),
    lambda q: q.with_columns(c.s.shift()),
    lambda q: q.with_columns(c.i.forward_fill()),
    lambda q: q.with_columns(c.w.sum().over("s")),
    lambda q: q.with_columns(w=pl.int_range(pl.len())),
    lambda q: q.with_columns(cat=c.s.cast(pl.Categorical)),
    lambda q: q.select(pl.all().reverse()),
    lambda q: q.head(4),
    lambda q: q.tail(3),
    lambda q: q.slice(2, 5),
    lambda q: q.slice(-4, 2),
    lambda q: q.slice(1),
    lambda q: q.cache(),
    lambda q: pl.concat([q, q.filter(c.b)]),
]
AGGREGATES = [
    pl.len(),
    c.i.sum(),
    c.u.sum(),
    c.b.sum(),
    c.m.sum(),
    c.f.sum(),
    c.f.mean(),
    c.m.mean(),
    c.b.mean(),
    c.d.mean(),
    c.f.min(),
    c.f.max(),
    c.f.nan_max(),
    c.s.min(),
    c.cat.max(),
    c.e.min(),
    c.d.max(),
    c.s.count(),
    c.s.len(),
    c.s.null_count(),
    c.s.first(),
    c.l.last(),
    c.w.last(),
    c.w.filter(c.b).first(),
    c.w.filter(c.b).mean(),
    c.b.any(),
    c.b.all(ignore_nulls=False),
    c.w.max() - c.i.min(),
    c.s.n_unique(),
    c.w.median(),
    c.i.std(),
    c.s.implode(),
    c.w.cum_sum().max(),
    (c.w - c.w.min()).sum(),
    pl.lit(2).sum(),
    pl.lit(1),
    pl.sum_horizontal(c("i", "w")).sum(),
    c("i", "w").max(),
    pl.nth(2).max(),
]


@st.composite
def frames(draw):
    height = draw(st.sampled_from([0, 1, 2, 9, 24]))
    choose = draw(st.randoms(use_true_random=True)).choice
    data = {name: [choose(values) for _ in range(height)] for name, (_, values) in COLUMNS.items()}
    return pl.LazyFrame(data, schema={name: dtype for name, (dtype, _) in COLUMNS.items()})


@st.composite
def ordered_queries(draw, most_steps=2):
    query = draw(frames())
    for _ in range(draw(st.integers(0, most_steps))):
        kind = draw(st.sampled_from(["step", "step", "step", "sort", "unique"]))
        if kind == "step":
            query = draw(st.sampled_from(STEPS))(query)
        elif kind == "sort":
            keys = draw(SCALAR_KEYS)
            flags = st.lists(st.booleans(), min_size=len(keys), max_size=len(keys))
            query = query.sort(keys, descending=draw(flags), nulls_last=draw(flags), maintain_order=True)
        else:
            keep = draw(st.sampled_from(["first", "last", "none"]))
            query = query.unique(draw(KEYS), keep=keep, maintain_order=True)
    return query


ENGINES = st.builds(SerialEngine, st.sampled_from([3, 2, 4, 1]), broadcast_rows=st.sampled_from([0, 1000]))
many = settings(
    max_examples=int(os.environ.get("QUERY_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)


def in_order(frame):
    """Rows in an order that depends on their values alone."""
    floats = pl.selectors.float()
    return frame.with_columns(pl.when(floats == 0).then(0.0).otherwise(floats).name.keep()).sort(
        pl.all().exclude(pl.List(pl.Int8), pl.List(pl.String)),
        *(c(n).hash() for n, t in frame.schema.items() if t.is_nested()),
    )


def check(query, engine, *, ordered):
    try:
        expected = query.collect()
    except pl.exceptions.PolarsError as error:
        with pytest.raises(type(error)):
            query.collect(engine=engine)
        return
    with recording() as records:
        result = query.collect(engine=engine)
    if not ordered:
        result, expected = in_order(result), in_order(expected)
    assert_frame_equal(result, expected)
    assert records.total("sent_bytes") == records.total("received_bytes")
    assert not records.tables["queries"][-1].note
    event("gathered" if records.reasons() else "partitioned")


@many
@given(ordered_queries(most_steps=4), ENGINES)
def test_steps_keep_rows_and_their_order(query, engine):
    check(query, engine, ordered=True)


def named(aggregates):
    return [
        aggregate.name.suffix(f"_{position}")
        if aggregate.meta.root_names() or aggregate.meta.has_multiple_outputs()
        else aggregate.alias(f"x{position}")
        for position, aggregate in enumerate(aggregates)
    ]


SOME_AGGREGATES = st.lists(st.sampled_from(AGGREGATES), min_size=1, max_size=3).map(named)


@many
@given(ordered_queries(), KEYS, SOME_AGGREGATES, st.booleans(), ENGINES)
def test_group_by(query, keys, aggregates, ordered, engine):
    check(query.group_by(keys, maintain_order=ordered).agg(aggregates), engine, ordered=ordered)


@many
@given(ordered_queries(), SOME_AGGREGATES, ENGINES)
def test_aggregates_of_all_rows(query, aggregates, engine):
    check(query.select(aggregates), engine, ordered=True)


@many
@given(
    ordered_queries(), KEYS, st.sampled_from(["first", "last", "none"]), st.sampled_from(STEPS[:3]), ENGINES
)
def test_distinct(query, keys, keep, step, engine):
    check(step(query.unique(keys, keep=keep)), engine, ordered=False)


KEY_PAIRS = [(name, name) for name in COLUMNS] + [
    ("i", "w"),
    ("u", "i"),
    ("f", c.f.cast(pl.Float32)),
    ("s", "cat"),
]


@many
@given(
    ordered_queries(1),
    ordered_queries(1),
    st.lists(
        st.sampled_from(KEY_PAIRS), min_size=1, max_size=2, unique_by=(lambda p: p[0], lambda p: str(p[1]))
    ),
    st.sampled_from(["inner", "left", "right", "full", "semi", "anti"]),
    st.sampled_from(["none", "none", "left_right", "right_left"]),
    st.booleans(),
    st.sampled_from([lambda q: q, lambda q: q.filter(c.d.is_null()), lambda q: q.select(pl.len())]),
    ENGINES,
)
def test_joins(left, right, pairs, how, order, nulls_equal, then, engine):
    left_on, right_on = zip(*pairs, strict=True)
    joined = left.join(
        right, left_on=left_on, right_on=right_on, how=how, maintain_order=order, nulls_equal=nulls_equal
    )
    check(then(joined), engine, ordered=order != "none" and how == "inner")


@many
@given(ordered_queries(1), st.sampled_from(["cross", "unequal", "self"]), ENGINES)
def test_joins_without_equal_keys_and_with_itself(query, kind, engine):
    narrow = query.select("i", "w", "s")
    joined = {
        "cross": narrow.join(narrow.head(3), how="cross"),
        "unequal": narrow.join_where(narrow, c.w < c.w_right),
        "self": narrow.filter(c.i > 0).join(narrow.filter(c.w < 2), on="s"),
    }
    check(joined[kind], engine, ordered=False)


# Together they make a hive column an integer, a float, a date, a boolean, a string or null.
HIVE_VALUES = ["1", "02", "2.5", "2020-01-01", "true", "a%20b", "__HIVE_DEFAULT_PARTITION__"]
AFTER_SCANS = [
    lambda q: q,
    lambda q: q.select(pl.len()),
    lambda q: q.select(pl.last()),
    lambda q: q.filter(c.a % 3 == 1),
    lambda q: q.filter(pl.last().is_null() | pl.last().cast(pl.String).str.contains("2")),
    lambda q: q.filter(pl.first() > 6),
    lambda q: q.slice(3, 5),
    lambda q: q.tail(4),
    lambda q: q.group_by("s", maintain_order=True).agg(c.a.sum(), pl.len()),
]


@many
@given(
    st.sampled_from(["parquet", "parquet", "csv", "ipc", "ndjson"]),
    st.lists(st.tuples(st.sampled_from(HIVE_VALUES), st.sampled_from([5, 0, 1, 12])), min_size=1, max_size=5),
    st.fixed_dictionaries(
        {},
        optional={
            "n_rows": st.sampled_from([7, 0, 100]),
            "row_index_name": st.just("row"),
            "row_index_offset": st.just(3),
            "include_file_paths": st.just("file"),
        },
    ),
    st.sampled_from(["folder", "pattern", "reversed", "repeated"]),
    st.sampled_from([32, 1]),
    st.sampled_from(AFTER_SCANS),
    ENGINES,
)
def test_scans_of_hive_paths_by_file_and_row_group(kind, files, options, naming, most_footers, then, engine):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("makespan.query.sources._MAX_FOOTERS_READ", most_footers)
        paths = []
        for position, (value, height) in enumerate(files):
            paths.append(Path(folder, f"part={value}", f"{position}.{kind}"))
            paths[-1].parent.mkdir(exist_ok=True)
            rows = pl.select(a=pl.int_range(height) + position * 100).with_columns(
                s=pl.format("s{}", c.a % 3)
            )
            getattr(rows, f"write_{kind}")(paths[-1], **({"row_group_size": 3} if kind == "parquet" else {}))
        named = {"folder": folder, "pattern": f"{folder}/*/*", "reversed": paths[::-1], "repeated": paths * 2}
        if kind in ("parquet", "ipc"):
            options = options | {"hive_partitioning": True}
        check(then(getattr(pl, f"scan_{kind}")(named[naming], **options)), engine, ordered=True)
