from types import SimpleNamespace

from makespan.adapters.dask.saturation import Saturation

CHUNK = SimpleNamespace(nbytes=8 << 20, dependencies=())
SMALL = SimpleNamespace(nbytes=28, dependencies=())


def after(ts, run_s, count=20):
    saturation = Saturation()
    for _ in range(count):
        saturation.observe(ts, run_s)
    return saturation


def test_only_brief_tasks_on_large_data_earn_a_reserve():
    assert [after(CHUNK, 0.01).slots(threads) for threads in (1, 4, 16)] == [2, 5, 18]
    assert after(SimpleNamespace(nbytes=8, dependencies=[CHUNK]), 0.01).slots(4) == 5
    assert after(SMALL, 0.01).slots(4) == after(CHUNK, 1.0).slots(4) == after(CHUNK, 0.01, 3).slots(4) == 4


def test_a_long_task_or_a_lull_ends_it():
    interrupted, idle = after(CHUNK, 0.01), after(CHUNK, 0.01)
    assert interrupted.observe(SMALL, 1.0)
    idle.tick()
    assert idle.slots(4) == 5
    idle.tick()
    assert interrupted.slots(4) == idle.slots(4) == 4
