import pytest

from makespan.adapters.spark.build import CompileError, build
from makespan.model.errors import UserError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "makespan"


def test_without_a_jdk_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"no javac.*Install a JDK"):
        build(("Bridge",), "", str(tmp_path), "4")


def test_a_spark_that_does_not_fit_names_the_cause_and_leaves_nothing(tmp_path, cache):
    with pytest.raises(CompileError, match=r"org\.apache\.spark"):
        build(("Bridge",), str(tmp_path), str(tmp_path), "4")
    assert not list(cache.iterdir())


def test_a_cache_that_cannot_be_written_says_so(tmp_path, cache):
    cache.touch()
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        build(("Bridge",), "", str(tmp_path), "4")
