import functools
import json
import random

import pytest

from makespan import open_run
from makespan.analysis.explain import Analysis
from makespan.analysis.render import render_report
from makespan.analysis.report import build_report
from makespan.trace.records.tasks import Actor, Attempt, Completion, Dispatch, Process, Span, Submission
from makespan.trace.synthetic import write_synthetic_run
from makespan.trace.writer import write_run
from tests.trace.made_up import at, attempt, call, cluster, flat, get, ns, task


def analyse(*parts, **fields):
    analysis = Analysis(open_run(write_run(flat([cluster(), *parts]), **fields)))
    assert sum(analysis.path.seconds_by_cause.values()) == pytest.approx(analysis.makespan_s, abs=1e-9)
    assert all((spent_ns >= 0).all() for spent_ns in analysis.path.spent_ns.values())
    return analysis


def figures(analysis):
    return analysis.work_s, analysis.ideal.critical_path_ns / 1e9


def causes(analysis):
    return {cause: spent_s for cause, spent_s in analysis.path.seconds_by_cause.items() if spent_s}


@pytest.mark.parametrize("seed", range(4))
def test_work_path_and_slack_equal_a_plain_computation(seed):
    chance = random.Random(seed)
    run_ms = [chance.choice([0, 0, chance.randrange(1000)]) for _ in range(80)]
    deps = [chance.sample(range(number), min(number, chance.randrange(4))) for number in range(80)]

    @functools.cache
    def start_ms(number):
        return max((start_ms(each) + run_ms[each] for each in deps[number]), default=0)

    @functools.cache
    def remaining_ms(number):
        return run_ms[number] + max(
            (remaining_ms(each) for each in range(80) if number in deps[each]), default=0
        )

    order = chance.sample(range(80), 80)
    analysis = analyse(
        [task(str(n), start_ms(n) / 1e3, run_ms[n] / 1e3, deps=map(str, deps[n])) for n in order]
    )
    longest_ms = max(map(remaining_ms, order))
    assert figures(analysis) == (sum(run_ms) / 1e3, longest_ms / 1e3)
    assert analysis.ideal.slack_ns.tolist() == [
        (longest_ms - start_ms(n) - remaining_ms(n)) * 10**6 for n in order
    ]


def test_each_phase_of_the_path_is_named():
    analysis = analyse(
        task("a", 0, 1, store=0.5),
        Process("new", "worker", started_ns=at(4), ready_ns=at(7)),
        attempt("b", 7, 1, process="new", outcome="failed"),
        task("b", 12, 2, deps=["a"], decided=2, fetch=1, deserialize_ns=ns(0.25)),
        task("aside", 0, 5),
    )
    assert causes(analysis) == {
        "running": 3,
        "store": 0.5,
        "scheduler": 0.5,
        "engine": 2,
        "worker_start": 3,
        "retries": 4,
        "fetch": 0.75,
        "deserialize": 0.25,
    }
    assert analysis.path.tasks.tolist() == [0, 1]


def test_the_driver_submitted_b_only_after_getting_a():
    tasks = task("a", 0, 2), task("early", 0, 3), task("b", 3.5, 2, submit=3.5)
    assert figures(analyse(*tasks)) == (7, 3)
    analysis = analyse(*tasks, get(0, 2.5, "a"))
    assert figures(analysis) == (7, 4)
    assert causes(analysis) == {"running": 4, "get": 0.5, "driver": 1}
    assert analysis.ideal.slack_ns.tolist() == [0, ns(1), 0]


def test_a_barrier_and_repeated_waits_cost_linear_edges():
    before, after = [f"a{n}" for n in range(100)], [f"b{n}" for n in range(100)]
    analysis = analyse(
        [task(name, 0, 1) for name in before],
        [get(1 + n / 100, 1 + n / 100, *before[: n + 1], kind="wait") for n in range(100)],
        [task(name, 2, 1, submit=2) for name in after],
    )
    assert figures(analysis) == (200, 2)
    assert len(analysis.graph.source) == 400


@pytest.mark.parametrize("blocked_ns", [None, ns(5)])
def test_a_blocked_parent_does_no_work_and_waits_for_its_children(blocked_ns):
    analysis = analyse(
        task("parent", 0, 8, blocked_ns=blocked_ns),
        task("short", 1, 1, submit=1, parent="parent"),
        task("long", 3, 4, submit=1, parent="parent"),
        get(2, 7, "short", "long", inside="parent"),
    )
    assert figures(analysis) == (3 + 1 + 4, 1 + 4 + 1)
    assert causes(analysis) == {"running": 6, "engine": 2}


@pytest.mark.parametrize(("concurrency", "path_s"), [(1, 7), (None, 7), (4, 3)])
def test_calls_follow_each_other_on_an_actor_that_takes_one_at_a_time(concurrency, path_s):
    analysis = analyse(
        Actor("a", "driver", "Store", concurrency),
        task("new", 0, 1, kind="actor_creation", actor="a"),
        [call(f"c{n}", 1 + 2 * n, 2) for n in range(3)],
    )
    assert figures(analysis) == (7, path_s)


def test_a_consumer_of_a_stream_does_not_wait_for_its_end():
    analysis = analyse(
        task("stream", 0, 10, kind="generator"), task("first", 1, 12, submit=1, deps=["stream"])
    )
    assert figures(analysis) == (22, 13)


def test_a_cycle_in_a_faulty_record_is_cut():
    analysis = analyse(task("a", 0, 1, deps=["b"]), task("b", 1, 1, deps=["a"]), task("c", 2, 1, parent="c"))
    assert figures(analysis) == (3, 2)


def test_a_failed_run_ends_with_what_was_still_running():
    analysis = analyse(
        task("a", 0, 1),
        [Submission(name, "driver", "hangs", at(0), deps=("a",)) for name in ("b", "queued")],
        Attempt("b", "worker", at(1), "n0", at(1)),
        state="failed",
        exit_code=1,
        end_ns=at(6),
    )
    report = build_report(analysis)
    assert (report["incomplete"], report["makespan_s"], report["outcomes"]["unfinished"]) == (True, 6, 2)
    assert report["path"]["by_function"] == {"hangs": 5, "f": 1}
    assert report["timeline"]["waiting"][-1] == 1


def test_parallelism_over_time_and_utilisation():
    report = build_report(analyse([task(f"t{n}", n // 2 * 3, 3) for n in range(4)]))
    assert report["timeline"] == {
        "bucket_s": 0.1,
        "actual": [2] * 60,
        "waiting": [2] * 30 + [0] * 30,
        "potential": [4] * 30 + [0] * 30,
    }
    assert (report["parallelism"], report["cpus"], report["utilisation"]) == (4, 4, 0.5)


def test_a_deep_chain():
    analysis = Analysis(open_run(write_synthetic_run(None, 5000, "chain")))
    assert analysis.ideal.critical_path_ns / 1e9 == analysis.work_s
    assert analysis.path.tasks.tolist() == list(range(5000))


def scrambled_records(chance):
    """Every kind of record, with fields missing, and ids and times that need not agree."""
    names = [f"t{number}" for number in range(chance.randrange(1, 25))]

    def time():
        return at(chance.randrange(40) / 4)

    def maybe(value):
        return chance.choice([value, value, None])

    def some():
        return tuple(chance.choices([*names, "outside"], k=chance.randrange(3)))

    def process():
        return chance.choice(["driver", "worker", "other"])

    yield Actor("a", "driver", maybe("Store"), maybe(1), maybe(time()))
    for name in names:
        kind = chance.choice(["task", "task", "generator", "actor_creation", "actor_call"])
        if maybe(True):
            actor = "a" if kind.startswith("actor") else None
            parent = maybe(maybe(chance.choice(names)))
            yield Submission(
                name, process(), chance.choice("fg"), time(), kind, some(), {"CPU": 2}, parent, actor
            )
        for _ in range(chance.randrange(3)):
            times = [maybe(time()) for _ in range(3)]
            sizes = [maybe(chance.randrange(10**9)) for _ in range(6)]
            outcome = maybe(chance.choice(["ok", "failed"]))
            yield Attempt(name, process(), time(), maybe("n0"), *times, outcome, None, *sizes)
        if maybe(True):
            yield Dispatch(name, "driver", time(), "service", maybe("n0"), maybe(time()))
        if maybe(True):
            yield Completion(name, "driver", time(), maybe(chance.choice(["ok", "cancelled"])))
        yield Span(name, process(), "get", "get", time(), time(), maybe(chance.choice(names)), None, some())


@pytest.mark.parametrize("seed", range(30, 36))
def test_any_records_give_a_sound_report(seed):
    state = "failed" if seed % 2 else "finished"
    report = build_report(analyse(list(scrambled_records(random.Random(seed))), state=state))
    assert 0 <= report["critical_path_s"] <= report["work_s"]
    assert min(report["waiting_s"].values()) >= 0
    assert all(row["slack_s"] >= 0 for row in report["longest_tasks"])
    json.dumps(report, allow_nan=False)
    render_report(report)


def test_what_a_task_leaves_running_is_not_storing_its_outputs():
    analysis = analyse(task("parent", 0, 1, store=0.5), task("late", 4, 1, submit=4, parent="parent"))
    assert causes(analysis) == {"running": 2, "store": 0.5, "background": 2.5}


def test_a_thread_in_a_worker_is_not_the_driver():
    rounds = [
        [
            Submission(f"t{start}", "worker", "poll", at(start)),
            attempt(f"t{start}", start, 1, process="other"),
            Span(f"get{start}", "worker", "get", "get", at(start), at(start + 1), awaited=(f"t{start}",)),
        ]
        for start in range(5, 10)
    ]
    analysis = analyse(Process("worker", "worker"), task("starter", 0, 2), rounds)
    assert causes(analysis) == {"running": 7, "background": 3}
    assert figures(analysis) == (7, 7)
    assert [finding.title for finding in analysis.findings] == [
        "A worker's background thread gets each poll before it submits the next"
    ]


def test_calls_without_an_end_are_told_apart():
    def sent(name, actor):
        return Submission(name, "driver", "Store.put", at(0), "actor_call", actor=actor)

    report = build_report(
        analyse(
            [task(name, 0, 1, kind="actor_creation", actor=name) for name in ("killed", "alive")],
            Actor("killed", "driver", ended_ns=at(1)),
            [sent("a", "killed"), sent("b", "alive"), sent("c", "foreign"), sent("d", "foreign")],
        )
    )
    counts = {name: count for name, count in report["outcomes"].items() if count}
    assert counts == {"ok": 2, "actor_ended": 1, "unfinished": 1, "outside": 2}
