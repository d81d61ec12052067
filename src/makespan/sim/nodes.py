"""The engine's side of a simulated node: room, worker processes, and what queues for them."""

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable

from makespan.model.events import Resources
from makespan.sim.clock import Clock
from makespan.sim.cluster import Machine
from makespan.sim.costs import Costs

_SLACK = 1e-6


class Host:
    """Workers that start at the same time share the real cores evenly."""

    def __init__(self, clock: Clock, cores: int | None) -> None:
        self._clock = clock
        self._cores = cores or math.inf
        # Each start ends when `_worked_ns`, the progress that all have in common, reaches its mark.
        self._starts: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._worked_ns = 0.0
        self._updated_ns = 0
        self._plan = 0

    def start_worker(self, work_ns: int, on_ready: Callable[[], None]) -> None:
        self._catch_up()
        heapq.heappush(self._starts, (self._worked_ns + work_ns, next(self._order), on_ready))
        self._replan()

    def _speed(self) -> float:
        return min(1.0, self._cores / max(len(self._starts), 1))

    def _catch_up(self) -> None:
        self._worked_ns += (self._clock.now_ns - self._updated_ns) * self._speed()
        self._updated_ns = self._clock.now_ns

    def _replan(self) -> None:
        self._plan += 1
        if self._starts:
            delay_ns = max(round((self._starts[0][0] - self._worked_ns) / self._speed()), 0)
            self._clock.after(delay_ns, self._end_start, self._plan)

    def _end_start(self, plan: int) -> None:
        if plan == self._plan:
            self._catch_up()
            on_ready = heapq.heappop(self._starts)[2]
            self._replan()
            on_ready()


class Node:
    """A task needs room and then a worker. It takes the first that is free, unless it needs a new one."""

    def __init__(
        self, number: int, machine: Machine, host: Host, costs: Costs, begin: Callable[[int, int], None]
    ) -> None:
        self.number = number
        self.machine = machine
        # Results of other nodes that were fetched, and when each arrives.
        self.copies_ns: dict[int, int] = {}
        self._free = dict(machine.resources)
        self._host = host
        self._costs = costs
        self._begin = begin
        # Equal requests are one object, so a queue's head speaks for all of it.
        self._for_room: dict[int, tuple[Resources, deque[int]]] = {}
        self._for_workers: deque[int] = deque()
        self._need_new_workers: set[int] = set()
        self._idle_workers = self._starting_workers = self._started_workers = 0

    def admit(self, task: int, request: Resources, *, needs_new_worker: bool) -> None:
        if needs_new_worker:
            self._need_new_workers.add(task)
        self._for_room.setdefault(id(request), (request, deque()))[1].append(task)
        self._serve(0)

    def give_back(self, request: Resources, *, worker: bool) -> None:
        for name, amount in request.items():
            self._free[name] += amount
        self._idle_workers += worker
        self._serve(self._costs.handover_ns)

    def take(self, request: Resources) -> None:
        """Whether or not there is room: a task that was blocked goes on at once."""
        for name, amount in request.items():
            self._free[name] -= amount

    def has_room(self, request: Resources) -> bool:
        return all(self._free.get(name, 0) + _SLACK >= amount for name, amount in request.items())

    def _serve(self, delay_ns: int) -> None:
        for key, (request, tasks) in list(self._for_room.items()):
            while tasks and self.has_room(request):
                self.take(request)
                if (task := tasks.popleft()) in self._need_new_workers:
                    self._start_worker(functools.partial(self._begin, task, 0))
                else:
                    self._for_workers.append(task)
            if not tasks:
                del self._for_room[key]
        while self._for_workers and self._idle_workers:
            self._idle_workers -= 1
            self._begin(self._for_workers.popleft(), delay_ns)
        while self._starting_workers < len(self._for_workers):
            self._starting_workers += 1
            self._start_worker(self._worker_ready)

    def _start_worker(self, on_ready: Callable[[], None]) -> None:
        self._started_workers += 1
        if self._started_workers > self.machine.cpus:
            work_ns = self._costs.extra_worker_ns
        else:
            work_ns = self._costs.early_worker_ns.get(self.machine.name, self._costs.first_worker_ns)
        self._host.start_worker(work_ns, on_ready)

    def _worker_ready(self) -> None:
        self._starting_workers -= 1
        self._idle_workers += 1
        self._serve(0)


def fits(request: Resources, machine: Machine) -> bool:
    return all(machine.resources.get(name, 0) + _SLACK >= amount for name, amount in request.items())
