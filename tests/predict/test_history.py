from concurrent.futures import ThreadPoolExecutor

import pytest

from makespan.predict import Estimator, History
from makespan.predict.estimator import MAX_CALLS_PER_FUNCTION


def save(path, fingerprint):
    estimator = Estimator()
    estimator.observe("f", fingerprint, 7)
    return History(path).save(estimator.take_changes())


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda index: save(tmp_path / "h", str(index)), range(24)))
    assert len(History(tmp_path / "h").load().functions["f"].calls_ns) == 24


@pytest.mark.parametrize("data", [b"", b"\xff\x00", b'{"version":1,"functions":{"f":{"mean_ns":-1}}}'])
def test_a_damaged_file_is_replaced(tmp_path, data):
    (tmp_path / "h").write_bytes(data)
    assert save(tmp_path / "h", "x")
    assert History(tmp_path / "h").load().call_ns("f", "x") == 7


def test_a_newer_format_is_left_alone(tmp_path):
    (tmp_path / "h").write_text('{"version":2}')
    assert not save(tmp_path / "h", "x")
    assert (tmp_path / "h").read_text() == '{"version":2}'


def test_the_oldest_calls_are_forgotten():
    estimator = Estimator()
    for index in range(MAX_CALLS_PER_FUNCTION + 1):
        estimator.observe("f", str(index), 7)
    assert (estimator.call_ns("f", "0"), estimator.call_ns("f", str(index))) == (None, 7)
    assert len(estimator.take_changes()["f"].calls_ns) <= MAX_CALLS_PER_FUNCTION
