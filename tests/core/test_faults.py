"""One seed picks a whole scenario: break things, heal them, then require progress."""

import random

import pytest

from makespan.core import Scheduler
from makespan.model import events as e
from makespan.model.config import QueueConfig, SchedulerConfig
from makespan.model.decisions import Loan, Placed
from makespan.model.errors import UserError
from makespan.model.job import ClientInfo
from makespan.policies import BUILT_IN, load_policy

SECOND = 10**9
NODES = {"a": {"CPU": 2}, "b": {"CPU": 4, "GPU": 2}, "c": {"CPU": 2}}
REQUESTS = [{"CPU": 1}] * 6 + [{"CPU": 2}, {"CPU": 0.5, "GPU": 0.6}, {}, {"CPU": 99}]


def simulate(seed):
    chance = random.Random(seed)
    config = SchedulerConfig(queues={"q0": QueueConfig(cap={"CPU": 3}), "q1": QueueConfig(weight=2)})
    core = Scheduler(load_policy(chance.choice(list(BUILT_IN))), config=config)
    requests = REQUESTS[: chance.choice([1, 7, 10])]
    # Resumed and re-reported tasks may overbook, so half of the seeds do without them.
    may_overbook = seed % 2
    held, released, log, now = [{}, {}], [{}, {}], [], 0

    def connect(job):
        info = ClientInfo(
            job=f"j{job}", cluster="c", queue=f"q{job}", takes_unready_tasks=True, takes_loans=True
        )
        core.connect(job, info, now)
        tell(job, *[e.NodeUp(*node) for node in NODES.items()], *held[job].values())
        tell(job, *[e.TaskStarted(*pair) for pair in released[job].items()])

    def tell(job, *events):
        core.apply(job, [event for event in events for _ in range(chance.choice([1, 1, 1, 2]))], now)

    def finish(job):
        runnable = [
            task for task in released[job] if not any(dep in held[job] for dep in held[job][task].deps)
        ]
        for task in runnable[: chance.randint(1, 4)]:
            function = held[job].pop(task).function
            del released[job][task]
            run_ns = 10**6 if function == "short" else chance.randrange(SECOND)
            tell(job, e.TaskFinished(task), e.TaskMeasured(task, function, task, run_ns), e.TaskResumed(task))

    def decide():
        for job, decisions in core.decide(now).items():
            log.extend(decisions)
            for decision in decisions:
                if isinstance(decision, Placed):
                    assert decision.task in held[job] and decision.task not in released[job]
                    released[job][decision.task] = decision.node
        core.check_invariants()
        if not may_overbook:
            for node in core._clusters["c"].nodes.by_id.values():
                assert min([*node.room.values(), *node.devices]) >= 0

    connect(0)
    connect(1)
    for step in range(400):
        now += chance.choice([10**5, 10**6, 10**7])
        job, roll = chance.randrange(2), chance.random()
        if roll < 0.5:
            deps = tuple(list(held[job])[-chance.randint(1, 2) :]) if chance.random() < 0.4 else ()
            kind = chance.choice(["task"] * 20 + ["actor", "generator", "group"])
            function, priority = chance.choice(["short"] * 5 + ["long"]), chance.choice([None, None, 2])
            submitted = e.TaskSubmitted(
                str(step), function, chance.choice(requests), deps, str(step), kind, priority
            )
            held[job][submitted.task] = submitted
            tell(job, submitted)
        elif roll < 0.9:
            finish(job)
        elif roll < 0.93:
            node = chance.choice(list(NODES))
            tell(job, chance.choice([e.NodeDown(node), e.NodeUp(node, NODES[node])]))
        elif roll < 0.95:
            core.status()
            assert all(answer.text for answer in core.why("short", now))
        elif may_overbook and roll < 0.96:
            connect(job)
        elif may_overbook and released[job]:
            tell(job, chance.choice([e.TaskBlocked, e.TaskResumed])(chance.choice(list(released[job]))))
        decide()
    tell(0, *[e.NodeUp(*node) for node in NODES.items()])
    for _ in range(400):
        if any(held):
            now += 10**7
            finish(0)
            finish(1)
            decide()
    assert held == [{}, {}]
    core.disconnect(0, now)
    core.disconnect(1, now)
    assert core.status().clusters == []
    return log


@pytest.mark.parametrize("seed", range(16))
def test_every_task_finishes_after_healing(seed):
    assert simulate(seed)


def test_a_seed_replays_exactly():
    assert simulate(1) == simulate(1)


@pytest.fixture
def core():
    core = Scheduler(load_policy())
    core.connect(0, ClientInfo(job="j", cluster="c", takes_loans=True), 0)
    core.apply(0, [e.NodeUp("n", {"CPU": 1})], 0)
    return core


def test_a_loan_stands_until_something_waits_and_a_blocked_parent_frees_its_cpu(core):
    assert core.decide(0) == {0: [Loan("n", {"CPU": 1})]}
    core.apply(0, [e.TaskSubmitted("parent", "f", {"CPU": 1}), e.TaskStarted("parent", "n")], 1)
    assert core.decide(1) == {}
    core.apply(0, [e.TaskSubmitted("child", "f", {"CPU": 1}, parent="parent")], 2)
    assert core.decide(2) == {0: [Loan(None)]}
    core.apply(0, [e.TaskBlocked("parent")], 3)
    assert core.decide(3) == {0: [Placed("child", "n", "policy", "resources")]}


def test_only_lasting_foreign_load_counts_and_it_expires(core):
    for second, foreign in enumerate([{}, {"CPU": 1}]):
        core.apply(0, [e.NodeUsage("n", {})], second * SECOND)
        assert core.status().clusters[0].nodes[0].foreign == foreign
    core.apply(0, [e.TaskSubmitted("t", "f", {"CPU": 1})], SECOND)
    assert core.decide(SECOND) == {}
    assert core.decide(core.next_wake_ns())[0][0].node == "n"


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf")])
def test_bad_amounts_are_refused(core, amount):
    with pytest.raises(UserError, match="CPU"):
        core.apply(0, [e.TaskSubmitted("t", "f", {"CPU": amount})], 0)
    core.check_invariants()
