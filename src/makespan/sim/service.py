"""The simulated adapter: it tells the real core what happens, and passes its decisions on."""

from collections import defaultdict
from collections.abc import Callable

from makespan.core import Scheduler
from makespan.model.decisions import Loan, Notice, Placed
from makespan.model.events import (
    Event,
    NodeUp,
    ResultDropped,
    TaskBlocked,
    TaskFinished,
    TaskKind,
    TaskMeasured,
    TaskResumed,
    TaskStarted,
    TaskSubmitted,
)
from makespan.model.job import ClientInfo
from makespan.sim.cluster import Machine
from makespan.sim.workload import Task

_CLIENT = 0
_KINDS: dict[str, TaskKind] = {"actor_creation": "actor", "generator": "generator"}


class Service:
    """The core learns a task's true run time only as a real one does: when the task has run."""

    def __init__(
        self, scheduler: Scheduler, tasks: list[Task], machines: list[Machine], *, is_ray: bool
    ) -> None:
        self.notices: dict[str, None] = {}
        self._scheduler = scheduler
        self._tasks = tasks
        self._events: list[Event] = [NodeUp(machine.name, machine.resources) for machine in machines]
        self._held: dict[str, int] = {}
        self._loan: Loan | None = None
        self._borrower: int | None = None
        self._reported = bytearray(len(tasks))
        self._finished = bytearray(len(tasks))
        # A reordered wait can put a task before its input, which the core must hear of first.
        self._behind: defaultdict[int, list[int]] = defaultdict(list)
        self._unreported_consumers = [0] * len(tasks)
        for task in tasks:
            for dep in task.deps if task.kind != "actor_call" else ():
                self._unreported_consumers[dep] += 1
        client = ClientInfo(job="whatif", cluster="whatif", takes_unready_tasks=is_ray, takes_loans=is_ray)
        scheduler.connect(_CLIENT, client, 0)

    def submit(self, index: int) -> None:
        reportable = [index]
        while reportable:
            index = reportable.pop()
            unknown = next((dep for dep in self._tasks[index].deps if not self._reported[dep]), None)
            if unknown is None:
                self._held[self._tasks[index].id] = index
                self._report(index)
                reportable += reversed(self._behind.pop(index, ()))
            else:
                self._behind[unknown].append(index)

    def borrow(self, index: int) -> str | None:
        """Start a lone, ready task on the lent slot and return its node, if that is possible."""
        task, loan = self._tasks[index], self._loan
        if loan is None or self._borrower is not None or self._held or task.kind != "task" or task.queue:
            return None
        if any(amount > loan.resources.get(name, 0) for name, amount in task.resources.items()):
            return None
        self._borrower = index
        self._start_unasked(index, loan.node)
        return loan.node

    def call_submitted(self, index: int) -> None:
        """The core hears of an actor's call only if a task waits for its result."""
        if self._unreported_consumers[index]:
            self._start_unasked(index, None)

    def blocked(self, index: int) -> None:
        self._events.append(TaskBlocked(self._tasks[index].id))

    def resumed(self, index: int) -> None:
        self._events.append(TaskResumed(self._tasks[index].id))

    def finished(self, index: int, node: str, run_ns: int) -> None:
        task = self._tasks[index]
        if not self._reported[index]:
            return
        if self._borrower == index:
            self._borrower = None
        if task.succeeded and task.kind in ("task", "generator"):
            measures = (run_ns, node, task.output_bytes, task.peak_memory_bytes)
            self._events.append(TaskMeasured(task.id, task.function, task.fingerprint, *measures))
        self._events.append(
            TaskFinished(task.id, "ok" if task.succeeded else "failed", node, task.output_bytes)
        )
        self._finished[index] = True
        self._drop_if_unwanted(index)

    def next_wake_ns(self) -> int | None:
        return self._scheduler.next_wake_ns()

    @property
    def has_news(self) -> bool:
        return bool(self._events)

    def decide(self, now_ns: int, release: Callable[[int, str | None], None]) -> None:
        events, self._events = self._events, []
        self._scheduler.apply(_CLIENT, events, now_ns)
        for decision in self._scheduler.decide(now_ns).get(_CLIENT, ()):
            if isinstance(decision, Placed):
                if (index := self._held.pop(decision.task, None)) is not None:
                    release(index, decision.node)
            elif isinstance(decision, Loan):
                self._loan = decision if decision.node is not None else None
            elif isinstance(decision, Notice):
                self.notices[decision.text] = None

    def _start_unasked(self, index: int, node: str | None) -> None:
        self._report(index)
        self._events.append(TaskStarted(self._tasks[index].id, node))
        for consumer in self._behind.pop(index, ()):
            self.submit(consumer)

    def _report(self, index: int) -> None:
        tasks = self._tasks
        task = tasks[index]
        deps = task.deps if task.kind != "actor_call" else ()
        self._reported[index] = True
        self._events.append(
            TaskSubmitted(
                task.id,
                task.function,
                task.resources,
                tuple(tasks[dep].id for dep in deps),
                task.fingerprint,
                _KINDS.get(task.kind, "task"),
                task.priority,
                parent=None if task.parent is None else tasks[task.parent].id,
            )
        )
        for dep in deps:
            self._unreported_consumers[dep] -= 1
            self._drop_if_unwanted(dep)

    def _drop_if_unwanted(self, index: int) -> None:
        if (
            self._finished[index]
            and not self._unreported_consumers[index]
            and self._tasks[index].output_bytes
        ):
            self._events.append(ResultDropped(self._tasks[index].id))
