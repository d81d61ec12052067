"""One seed picks a whole scenario: break things, heal them, then require progress."""

import itertools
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


class Simulation:
    """Two jobs, each a driver and a worker. It sends no usage reports, so the backstop hides no hang."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        config = SchedulerConfig(queues={"q0": QueueConfig(cap={"CPU": 3}), "q1": QueueConfig(weight=2)})
        self.core = Scheduler(load_policy(chance.choice(list(BUILT_IN))), config=config)
        self.requests = REQUESTS[: chance.choice([1, 7, 10])]
        # Resumed and re-reported tasks may overbook, so some seeds do without them.
        self.may_overbook = seed % 4
        self.now, self.log, self.ids = 0, [], map(str, itertools.count())
        self.unfinished, self.owners, self.released = {}, {}, {}
        # Tasks that will block on a child when they run, and the child of each that has.
        self.parents, self.children = set(), {}

    def tell(self, client, *events):
        repeated = [event for event in events for _ in range(self.chance.choice([1, 1, 1, 2]))]
        self.core.apply(client, repeated, self.now)

    def connect(self, client):
        job = client % 2
        info = ClientInfo(
            job=f"j{job}", cluster="c", queue=f"q{job}", takes_unready_tasks=True, takes_loans=True
        )
        self.core.connect(client, info, self.now)
        self.tell(client, *[e.NodeUp(*node) for node in NODES.items()])
        for task, submitted in self.unfinished.items():
            if self.owners[task] == client:
                self.tell(client, submitted)
                if task in self.released:
                    self.tell(client, e.TaskStarted(task, self.released[task]))
        self.tell(client, *[e.TaskBlocked(task) for task in self.children if self.worker(task) == client])

    def worker(self, task):
        return self.owners[task] % 2 + 2

    def submit(self, client, function, resources, deps=(), blocks=False, **options):
        task = next(self.ids)
        self.unfinished[task] = e.TaskSubmitted(task, function, resources, deps, task, **options)
        self.owners[task] = client
        if blocks:
            self.parents.add(task)
        self.tell(client, self.unfinished[task])
        return task

    def submit_one(self, job):
        chance, ours = self.chance, [task for task in self.unfinished if self.owners[task] == job]
        self.submit(
            job,
            chance.choice(["short"] * 5 + ["long"]),
            chance.choice(self.requests),
            tuple(ours[-chance.randint(1, 2) :]) if chance.random() < 0.4 else (),
            kind=chance.choice(["task"] * 20 + ["actor", "generator", "group"]),
            priority=chance.choice([None, None, 2]),
        )

    def submit_chains(self, job):
        """Enough to fill the cluster, each with a link that blocks."""
        length = self.chance.choice([2, 12])
        for _ in range(8):
            deps = ()
            for link in range(length):
                deps = (self.submit(job, "short", {"CPU": 1}, deps, blocks=link == length * 3 // 4 - 1),)

    def start_unasked(self, client, only_unready):
        for task, submitted in self.unfinished.items():
            is_chosen = self.waits_for_inputs(task) or not only_unready
            if is_chosen and self.owners[submitted.task] == client and task not in self.released:
                self.released[task] = None
                self.tell(client, e.TaskStarted(task))

    def waits_for_inputs(self, task):
        return any(dep in self.unfinished for dep in self.unfinished[task].deps)

    def run_some(self):
        """The engine runs a released task only once its inputs are done."""
        runnable = (
            task
            for task in self.released
            if not self.waits_for_inputs(task) and self.children.get(task) not in self.unfinished
        )
        for task in list(itertools.islice(runnable, self.chance.randint(1, 8))):
            worker = self.worker(task)
            if task in self.parents and task not in self.children:
                self.children[task] = self.submit(worker, "child", {"CPU": 1}, parent=task)
                self.tell(worker, e.TaskBlocked(task))
                continue
            function = self.unfinished.pop(task).function
            del self.released[task]
            self.children.pop(task, None)
            run_ns = 10**6 if function == "short" else self.chance.randrange(SECOND)
            self.tell(self.owners[task], e.TaskFinished(task))
            self.tell(worker, e.TaskMeasured(task, function, task, run_ns), e.TaskResumed(task))

    def decide(self):
        for decisions in self.core.decide(self.now).values():
            self.log += decisions
            for decision in decisions:
                if isinstance(decision, Placed):
                    assert decision.task in self.unfinished and decision.task not in self.released
                    self.released[decision.task] = decision.node
        self.core.check_invariants()
        if not self.may_overbook:
            for node in self.core._clusters["c"].nodes.by_id.values():
                assert min([*node.room.values(), *node.devices]) >= 0

    def disturb(self):
        chance = self.chance
        job, roll = chance.randrange(2), chance.random()
        if roll < 0.45:
            self.submit_one(job)
        elif roll < 0.88:
            self.run_some()
        elif roll < 0.91:
            node = chance.choice(list(NODES))
            self.tell(job, chance.choice([e.NodeDown(node), e.NodeUp(node, NODES[node])]))
        elif roll < 0.93:
            self.core.status()
            assert all(answer.text for answer in self.core.why("short", self.now))
        elif not self.may_overbook:
            return
        elif roll < 0.94:
            self.submit_chains(job)
        elif roll < 0.95:
            self.start_unasked(job, only_unready=chance.random() < 0.5)
        elif roll < 0.97:
            self.connect(chance.randrange(4))
        elif others := [task for task in self.released if task not in self.children]:
            task = chance.choice(others)
            self.tell(self.worker(task), chance.choice([e.TaskBlocked, e.TaskResumed])(task))

    def settle(self, reconnects=False):
        self.tell(0, *[e.NodeUp(*node) for node in NODES.items()])
        for _ in range(1000):
            if not self.unfinished:
                return
            self.now += 10**7
            self.run_some()
            if reconnects and len(self.children) >= 8:
                self.connect(1)
            self.decide()
        raise AssertionError(f"hung: {self.core.why(next(iter(self.unfinished)), self.now)}")


def simulate(seed):
    simulation = Simulation(seed)
    for client in range(4):
        simulation.connect(client)
    for _ in range(250):
        simulation.now += simulation.chance.choice([10**5, 10**6, 10**7])
        simulation.disturb()
        simulation.decide()
    simulation.settle()
    if simulation.may_overbook:  # only a quiet cluster sends followers
        simulation.submit_chains(1)
        simulation.settle(reconnects=seed % 2)
    for client in range(4):
        simulation.core.disconnect(client, simulation.now)
    assert simulation.core.status().clusters == []
    return simulation.log


@pytest.mark.parametrize("seed", range(24))
def test_every_task_finishes_after_healing(seed):
    assert simulate(seed)


@pytest.mark.parametrize("seed", [1, 2, 3, 6])
def test_wrong_usage_reports_and_long_standstills_leave_the_books_right(seed):
    simulation = Simulation(seed)
    for client in range(4):
        simulation.connect(client)
    simulation.submit_chains(1)
    for step in range(300):
        simulation.now += SECOND
        if step % 30 < 15:
            simulation.disturb()
        for node, total in NODES.items():
            simulation.tell(0, e.NodeUsage(node, total if simulation.chance.random() < 0.8 else {}))
        simulation.decide()
    assert any(isinstance(one, Placed) and one.place_reason == "backstop" for one in simulation.log)
    simulation.now += 10 * SECOND
    simulation.settle()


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
