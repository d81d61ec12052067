"""A small engine that obeys the real scheduler, in simulated time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from makespan.core import Scheduler
from makespan.model.config import SchedulerConfig
from makespan.model.decisions import Notice, Placed
from makespan.model.events import Event, NodeUp, TaskFinished, TaskMeasured, TaskSubmitted
from makespan.model.job import ClientInfo
from makespan.model.policy import Policy
from makespan.policies import load_policy
from makespan.predict import Estimator

_SECOND = 1_000_000_000


@dataclass(eq=False)
class FakeTask:
    """What was asked for, and once it has run, where and when."""

    id: str
    function: str
    seconds: float
    resources: dict[str, float]
    deps: tuple["FakeTask", ...] = field(repr=False)
    job: str
    fingerprint: str
    output_bytes: int
    peak_memory_bytes: int | None
    node: str | None = None
    start_s: float | None = None
    finish_s: float | None = None
    place_reason: str = ""
    wait_reason: str = ""


class FakeCluster:
    """Add nodes, submit tasks, call `run`, and look at where and when each task ran."""

    def __init__(
        self,
        policy: Policy | str = "critical-path",
        *,
        config: SchedulerConfig | None = None,
        learned_from: "FakeCluster | None" = None,
        latency_s: float = 0.0,
    ) -> None:
        self.estimator: Estimator = learned_from.estimator if learned_from else Estimator()
        chosen = load_policy(policy) if isinstance(policy, str) else policy
        self.scheduler = Scheduler(chosen, self.estimator, config)
        # In the order in which they started.
        self.started: list[FakeTask] = []
        # What a job's user would be told, such as that the policy was overruled.
        self.notices: list[str] = []
        self._latency_ns = round(latency_s * _SECOND)
        self._now_ns = 0
        self._agenda: list[tuple[int, int, Callable[[], None]]] = []
        self._counter = itertools.count()
        self._clients: dict[str, int] = {}
        self._tasks: dict[str, FakeTask] = {}
        self._free: dict[str, dict[str, float]] = {}
        # Released tasks that wait for room or for inputs: by node, and under None those that may go anywhere.
        self._backlog: dict[str | None, deque[FakeTask]] = {None: deque()}

    @property
    def now_s(self) -> float:
        return self._now_ns / _SECOND

    def add_job(self, job: str, *, queue: str | None = None, priority: int = 0) -> None:
        self._clients[job] = len(self._clients)
        info = ClientInfo(job=job, cluster="fake", queue=queue, priority=priority, takes_unready_tasks=True)
        self.scheduler.connect(self._clients[job], info, self._now_ns)

    def add_node(
        self, node: str, resources: Mapping[str, float], labels: Mapping[str, str] | None = None
    ) -> None:
        self._free[node], self._backlog[node] = dict(resources), deque()
        self._tell("job", NodeUp(node, dict(resources), dict(labels or {})))

    def submit(
        self,
        function: str,
        seconds: float = 1.0,
        resources: Mapping[str, float] | None = None,
        *,
        deps: Iterable[FakeTask] = (),
        job: str = "job",
        fingerprint: str = "",
        output_bytes: int = 0,
        peak_memory_bytes: int | None = None,
        **options: Any,
    ) -> FakeTask:
        """It asks for one CPU by default. `options` are `priority`, `queue`, `kind`, `labels` and `nodes`."""
        need = {"CPU": 1.0} if resources is None else dict(resources)
        task_id = f"{function}-{len(self._tasks)}"
        task = self._tasks[task_id] = FakeTask(
            task_id, function, seconds, need, tuple(deps), job, fingerprint, output_bytes, peak_memory_bytes
        )
        dep_ids = tuple(dep.id for dep in task.deps)
        self._tell(job, TaskSubmitted(task_id, function, need, dep_ids, fingerprint, **options))
        return task

    def run(self, seconds: float | None = None) -> float:
        """Runs for that long, or until nothing more can happen. Returns the time."""
        end_ns = None if seconds is None else self._now_ns + round(seconds * _SECOND)
        while True:
            self._decide()
            wake_ns = self.scheduler.next_wake_ns()
            times_ns = [self._agenda[0][0]] if self._agenda else []
            if wake_ns is not None and (times_ns or self.scheduler.gauges().queued):
                times_ns.append(wake_ns)
            if not times_ns or (end_ns is not None and min(times_ns) > end_ns):
                break
            self._now_ns = max(self._now_ns, min(times_ns))
            while self._agenda and self._agenda[0][0] <= self._now_ns:
                heapq.heappop(self._agenda)[2]()
        self._now_ns = end_ns or self._now_ns
        self.scheduler.check_invariants()
        return self.now_s

    def why(self, task: FakeTask) -> str:
        """The sentence that `makespan why` would print for an unfinished task."""
        return " ".join(answer.text for answer in self.scheduler.why(task.id, self._now_ns, task.job))

    def _tell(self, job: str, *events: Event) -> None:
        if job not in self._clients:
            self.add_job(job)
        self.scheduler.apply(self._clients[job], events, self._now_ns)

    def _after(self, delay_ns: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self._now_ns + delay_ns, next(self._counter), action))

    def _decide(self) -> None:
        decisions = [decision for batch in self.scheduler.decide(self._now_ns).values() for decision in batch]
        self.notices += [decision.text for decision in decisions if isinstance(decision, Notice)]
        if placed := [decision for decision in decisions if isinstance(decision, Placed)]:
            self._after(self._latency_ns, lambda: self._release(placed))

    def _release(self, decisions: list[Placed]) -> None:
        for decision in decisions:
            task = self._tasks[decision.task]
            task.place_reason, task.wait_reason = decision.place_reason, decision.wait_reason
            self._backlog[decision.node].append(task)
            self._start_backlog(decision.node)

    def _start_backlog(self, node: str | None) -> None:
        backlog = self._backlog[node]
        for _ in range(len(backlog)):
            task = backlog.popleft()
            is_ready = all(dep.finish_s is not None for dep in task.deps)
            if not (is_ready and any(self._start(task, where) for where in ([node] if node else self._free))):
                backlog.append(task)

    def _start(self, task: FakeTask, node: str) -> bool:
        free = self._free[node]
        if any(free.get(name, 0) < amount - 1e-9 for name, amount in task.resources.items()):
            return False
        for name, amount in task.resources.items():
            free[name] = free.get(name, 0) - amount
        task.node, task.start_s = node, self.now_s
        self.started.append(task)
        if task.seconds != float("inf"):
            self._after(round(task.seconds * _SECOND), lambda: self._finish(task, node))
        return True

    def _finish(self, task: FakeTask, node: str) -> None:
        task.finish_s = self.now_s
        for name, amount in task.resources.items():
            self._free[node][name] += amount
        size, run_ns = task.output_bytes, round(task.seconds * _SECOND)
        self._tell(
            task.job,
            TaskFinished(task.id, "ok", node, size),
            TaskMeasured(
                task.id, task.function, task.fingerprint, run_ns, node, size, task.peak_memory_bytes
            ),
        )
        self._start_backlog(node)
        self._start_backlog(None)
