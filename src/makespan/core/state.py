"""The core's data. Dicts with None values are sets that keep their order, so that a replay is exact.

A cluster has queues, a queue has one member for each job that uses it, and a member has one line for
each shape of request.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict, deque
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from makespan.core.amounts import UNIT, Need, Units, dominant_share, to_resources
from makespan.core.nodes import Node, NodeTable, Request, Shape
from makespan.model.config import QueueConfig
from makespan.model.events import Resources, TaskKind
from makespan.model.job import ClientInfo

MS = 1_000_000
SECOND = 1_000_000_000
NO_INPUTS: Mapping[str, int] = MappingProxyType({})

# The engine has these two but cannot run them, so they are charged nothing: PASSED fitted no node, and
# EARLY still waits for inputs.
WAITING, READY, RUNNING, PASSED, EARLY, DONE = range(6)

# Negated priority, the policy's key, the engine's order, the sequence, and the task.
TaskEntry = tuple[int, Any, float, int, "Task"]


class Task:
    """Policies see this as a `TaskView`."""

    __slots__ = (
        "blocked", "bound_for", "client", "dependents", "deps", "depth", "devices", "entry", "estimate_ns",
        "fingerprint", "habit", "id", "input_bytes", "line", "missing", "node", "order", "overruled",
        "parent", "priority", "rank_ns", "retained_bytes", "sequence", "since_ns", "state", "stream",
        "wait_reason", "waited_ns",
    )  # fmt: skip

    def __init__(self, task_id: str, client: Client, habit: Habit, line: Line, sequence: int) -> None:
        self.id = task_id
        self.client = client
        self.habit = habit
        self.line = line
        self.sequence = sequence
        self.fingerprint = ""
        self.priority = 0
        self.order = 0.0
        self.parent: Task | None = None
        self.depth = 0
        self.state = WAITING
        self.blocked = False
        self.overruled = False
        # When it entered its state.
        self.since_ns = 0
        self.wait_reason = ""
        self.waited_ns = 0
        self.deps: tuple[Task, ...] = ()
        self.missing = 0
        self.dependents: list[Task] | None = None
        self.estimate_ns = 0
        self.rank_ns = 0
        self.input_bytes = NO_INPUTS
        self.retained_bytes = 0
        self.entry: TaskEntry | None = None
        self.node: Node | None = None
        # The id of the node that an early task will run on.
        self.bound_for: str | None = None
        self.devices: tuple[int, ...] = ()
        self.stream: Stream | None = None

    @property
    def function(self) -> str:
        return self.habit.function

    @property
    def kind(self) -> TaskKind:
        return self.line.shape.request.kind

    @property
    def resources(self) -> Resources:
        return to_resources(self.line.shape.amounts)


class Habit:
    """How one function behaves in one job."""

    def __init__(self, function: str) -> None:
        self.function = function
        # The estimate for unknown arguments. It moves in large steps only, or equal tasks would reorder.
        self.typical_ns = 0
        self.longest_ns = 0
        self.output_bytes = 0
        self.learned_memory = 0
        self.measured = 0
        self.mean_ns = 0
        # Short calls in a row, as workers measured them and as we saw them from outside.
        self.measured_streak = 0
        self.seen_streak = 0
        self.has_long_calls = False


class Stream:
    """Short tasks of one line that share slots on one node."""

    def __init__(self, line: Line, node: Node, now_ns: int) -> None:
        self.line = line
        self.node = node
        self.slots = 0
        self.tasks: dict[Task, None] = {}
        # Those of them that wait for another, and so cannot use a slot.
        self.unready = 0
        self.progress_ns = now_ns
        self.stalled = False
        # Tasks that wait only for one of ours, and may follow it here.
        self.followers: deque[Task] = deque()


class Line:
    """A member's tasks of one shape. Those that are ready stand in a heap, with stale entries left in."""

    def __init__(self, member: Member, shape: Shape) -> None:
        self.member = member
        self.shape = shape
        self.live = 0
        self.ready = 0
        self.running = 0
        self.heap: list[TaskEntry] = []
        self.arrivals: deque[Task] = deque()
        self.reason = ""
        self.missed_ns = -1
        # When it was last served or began to wait, by the clock and by its queue's count of picks.
        self.served_ns = 0
        self.served_pick = 0
        # When its oldest task last went out of turn, and how many have gone since.
        self.aged_ns = 0
        self.picks_since_aged = 0
        # Its reservation holds even against tasks that the policy puts first.
        self.owed = True
        self.reservation: Node | None = None
        self.streams: dict[Node, Stream] = {}
        self.hungry: dict[Stream, None] = {}
        self.slots = 0

    def head(self) -> TaskEntry:
        heap = self.heap
        while heap[0][4].entry is not heap[0]:
            heapq.heappop(heap)
        return heap[0]

    def oldest(self) -> Task:
        arrivals = self.arrivals
        while arrivals[0].state != READY or arrivals[0].line is not self:
            arrivals.popleft()
        return arrivals[0]

    def compact(self) -> None:
        if len(self.heap) > 2 * self.ready + 64:
            self.heap = [entry for entry in self.heap if entry[4].entry is entry]
            heapq.heapify(self.heap)
        if len(self.arrivals) > 2 * self.ready + 64:
            still_here = (task for task in self.arrivals if task.state == READY and task.line is self)
            self.arrivals = deque(dict.fromkeys(still_here))


class Queue:
    def __init__(self, name: str, config: QueueConfig, cluster: Cluster) -> None:
        self.name = name
        self.config = config
        self.cluster = cluster
        self.cap = {resource: round(amount * UNIT) for resource, amount in config.cap.items()}
        self.used: Units = {}
        # The part of that which actors and groups hold.
        self.lasting: Units = {}
        # Running work that counts against the cap, by kind.
        self.capped: dict[str, int] = dict.fromkeys(("task", "generator", "actor", "group"), 0)
        # A large request for which room under the cap is kept.
        self.claimant: Line | None = None
        self.overruns = 0
        self.past_cap: Task | None = None
        self.picks = 0
        self.served_at = 0
        self.moved_ns = 0

    @property
    def weighted_share(self) -> float:
        return dominant_share(self.used, self.cluster.nodes.capacity) / self.config.weight


class Member:
    def __init__(self, job: Job, queue: Queue) -> None:
        self.job = job
        self.queue = queue
        self.used: Units = {}
        self.lasting = 0
        self.lines: dict[Shape, Line] = {}
        self.served_pick = 0

    @property
    def share(self) -> float:
        return dominant_share(self.used, self.queue.cluster.nodes.capacity)


class Job:
    def __init__(self, info: ClientInfo, cluster: Cluster) -> None:
        self.info = info
        self.cluster = cluster
        self.clients: dict[Client, None] = {}
        # By queue.
        self.members: dict[str, Member] = {}
        self.tasks: dict[str, Task] = {}
        self.finished = 0
        self.blocked = 0
        self.passed_on = 0
        self.habits: dict[str, Habit] = {}
        # The node, size and number of consumers of large results, by task.
        self.results: OrderedDict[str, tuple[str | None, int, int]] = OrderedDict()
        # A worker can say that a task blocks before its owner has reported it.
        self.blocked_early: OrderedDict[str, None] = OrderedDict()
        self.notices: dict[str, None] = {}
        self.trusts_estimates = True
        self.right_ns = 0
        self.wrong_ns = 0
        self.longest_estimate_ns = 0
        self.burst_start_ns = 0
        self.gather_until_ns = 0


class Client:
    def __init__(self, client_id: int, info: ClientInfo, job: Job, member: Member) -> None:
        self.id = client_id
        self.info = info
        self.job = job
        self.member = member
        self.live = 0
        self.loan: Node | None = None
        self.lent_task: Task | None = None


class Trial(NamedTuple):
    """The task that the backstop released last."""

    task: Task
    rooms: dict[Node, Units]
    # The cluster's count at that time, and how many had been released since it last changed.
    finishes: int
    tries: int


class Cluster:
    def __init__(self, name: str, nodes: NodeTable, now_ns: int) -> None:
        self.name = name
        self.nodes = nodes
        self.had_nodes_ns = now_ns
        self.jobs: dict[str, Job] = {}
        self.queues: dict[str, Queue] = {}
        self.shapes: dict[Request, Shape] = {}
        # The same shapes, by their requests as clients write them.
        self.shapes_as_written: dict[tuple[Any, ...], Shape] = {}
        self.shapes_in_use: dict[Shape, None] = {}
        self.waiting: OrderedDict[Line, None] = OrderedDict()
        # How many waiting lines no round has looked at since the last event.
        self.unseen_lines = 0
        self.reserving: dict[Line, None] = {}
        # Since when the room kept for these is open to all, because nothing was finishing.
        self.lapsed: dict[Line, int] = {}
        # Room that a queue's generators have just left and that it has not taken again, and until when.
        self.refills: dict[Queue, deque[tuple[int, Need]]] = {}
        # Tasks that run on a node unknown to us, and the recent peaks of that.
        self.floating: Units = {}
        self.floating_peaks: tuple[Units, Units] = ({}, {})
        self.floating_peak_since_ns = now_ns
        # Actors and groups likewise, until they show up in the engine's reports as foreign load.
        self.settling: Units = {}
        self.settling_tasks: OrderedDict[Task, None] = OrderedDict()
        self.reports_usage = False
        self.foreign: Units = {}
        self.foreign_reported_ns: OrderedDict[Node, int] = OrderedDict()
        # Booked, but steadily reported free.
        self.absent: Units = {}
        self.just_reported: dict[Node, None] = {}
        self.trial: Trial | None = None
        # Of work that needs resources.
        self.started_ns = self.finished_ns = now_ns
        self.finishes = 0
        # Least recent progress first.
        self.streams: OrderedDict[Stream, None] = OrderedDict()
        self.followed: dict[Stream, None] = {}
        # Least recently active first.
        self.borrowers: OrderedDict[Client, None] = OrderedDict()
        self.asking: list[Task] = []
        # When, to whom, at what priority and for what shape room was last given.
        self.last_served: tuple[int, Member, int, Shape] | None = None
        self.wake_ns: int | None = None

    def wake_at(self, time_ns: int) -> None:
        if self.wake_ns is None or time_ns < self.wake_ns:
            self.wake_ns = time_ns

    def shape_of(self, request: Request) -> Shape:
        shape = self.shapes.get(request)
        if shape is None:
            if len(self.shapes) > 2 * len(self.shapes_in_use) + 256:
                self.shapes = {kept.request: kept for kept in self.shapes_in_use}
                self.shapes_as_written.clear()
            shape = self.shapes[request] = Shape(request)
        return shape

    def pooled_room(self, name: str) -> int:
        """What is free in all, counting work whose node we do not know."""
        unseen = max(0, self.settling.get(name, 0) - self.foreign.get(name, 0))
        return self.nodes.room.get(name, 0) - self.floating.get(name, 0) - unseen
