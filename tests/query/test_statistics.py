import pickle

import polars as pl
import pytest

from makespan.query import Statistics
from tests.query.support import SerialEngine

QUERY = pl.LazyFrame({"a": range(300)}).unique("a")


def test_statistics_are_off_unless_asked_for(monkeypatch):
    def names(**options):
        with SerialEngine(**options) as engine:
            QUERY.collect(engine=engine)
        return engine.global_statistics().list_stat_names()

    assert names() == []
    monkeypatch.setenv("RAPIDSMPF_STATISTICS", "1")
    assert {"shuffle-payload-send", "shuffle-participation", "stage-time", "host-memory-peak"} <= set(names())
    assert names(statistics=False) == []


def test_gathered_statistics_are_copies_in_rank_order():
    engine = SerialEngine(3, statistics=True)
    QUERY.select(pl.len()).collect(engine=engine)
    first = engine.gather_statistics()
    QUERY.collect(engine=engine)
    assert ["gather-payload-recv" in rank.to_dict() for rank in first] == [True, False, False]
    assert [rank.get_stat("shuffle-participation")["value"] for rank in first] == [1, 1, 1]
    assert engine.global_statistics(clear=True).get_stat("shuffle-participation")["value"] == 6
    assert engine.global_statistics().to_dict() == {}
    assert pickle.loads(pickle.dumps(first[1])).to_dict() == first[1].to_dict()


def test_merging_sums_counts_and_values_and_keeps_the_maximum():
    one, other = Statistics(), Statistics()
    for statistics, value in ((one, 1024), (one, 3072), (other, 2048)):
        statistics.add_stat("shuffle-payload-send", value)
    merged = Statistics.merge([one, other])
    assert merged.get_stat("shuffle-payload-send") == {"count": 3, "value": 6144, "max": 3072}
    assert str(merged) == "Statistics:\n - shuffle-payload-send: 6 KiB (count 3, max 3 KiB)"
    with pytest.raises(KeyError, match="shuffle-payload-send"):
        merged.get_stat("other")
