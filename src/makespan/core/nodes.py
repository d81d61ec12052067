"""Nodes, classes of equal requests, and an index that finds a node with room without a scan."""

from __future__ import annotations

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from makespan.core.amounts import UNIT, Need, Units, add, dominant_share, to_resources
from makespan.model.errors import UserError
from makespan.model.events import Resources, TaskKind

if TYPE_CHECKING:
    from makespan.core.state import Line, Task

_MAX_DEVICES = 1024

# Has GPUs, the policy's key, a stamp that is unique to this state of the node, and the node.
NodeEntry = tuple[bool, Any, int, "Node"]


class Node:
    """Policies see this as a `NodeView`."""

    def __init__(self, node_id: str) -> None:
        self.id = node_id
        self.host = ""
        self.labels: dict[str, str] = {}
        self.capacity: Units = {}
        self.booked: Units = {}
        self.foreign: Units = {}
        # Capacity less what is booked and foreign. Negative when overbooked.
        self.room: Units = {}
        # The free part of each GPU.
        self.devices: list[int] = []
        # Memory that its tasks are expected to use beyond what they asked for.
        self.learned_memory = 0
        self.tasks: dict[Task, None] = {}
        self.given = 0
        self.reserved: Line | None = None
        self.stamp = 0
        self.entry: NodeEntry | None = None
        # The most that we had booked lately, which the engine's lagging reports may still show.
        self.peak: Units = {}
        self.earlier_peak: Units = {}
        self.peak_since_ns = 0
        self.unexplained: Units = {}
        self.unexplained_since_ns = 0
        # The least that the engine reported free in each of the last few seconds, by when that began.
        self.reports: list[tuple[int, Units]] = []
        self.absent: Units = {}

    @property
    def total(self) -> Resources:
        return to_resources(self.capacity)

    @property
    def free(self) -> Resources:
        return {name: max(0, amount) / UNIT for name, amount in self.room.items()}

    @property
    def load(self) -> float:
        return dominant_share(self.booked, self.capacity)

    @property
    def running(self) -> int:
        return len(self.tasks)

    def take_devices(self, amount: int) -> tuple[int, ...]:
        """As Ray does: whole GPUs are the first free ones, and a fraction goes where it leaves least."""
        devices = self.devices
        if amount >= UNIT:
            taken = sorted(range(len(devices)), key=lambda index: -devices[index])[: -(-amount // UNIT)]
        else:
            taken = sorted(
                range(len(devices)), key=lambda index: (devices[index] < amount, abs(devices[index] - amount))
            )[:1]
        for index in taken:
            devices[index] -= min(amount, UNIT)
        return tuple(taken)


def devices_fit(devices: list[int], amount: int) -> bool:
    if amount < UNIT:
        return max(devices, default=0) >= amount
    return devices.count(UNIT) >= min(_MAX_DEVICES, -(-amount // UNIT))


class Request(NamedTuple):
    need: Need
    kind: TaskKind = "task"
    nodes: tuple[str, ...] | None = None
    labels: tuple[tuple[str, str], ...] = ()
    engine_places: bool = False
    learned_memory: int = 0
    # The busy node that the policy chose.
    pinned_to: str | None = None


class Shape:
    """One request, shared by all the tasks that make it, with the nodes that have room for it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.need = request.need
        self.amounts = dict(request.need)
        # What a blocked task keeps.
        self.kept = tuple(pair for pair in request.need if pair[0] != "CPU")
        self.gpus = self.amounts.get("GPU", 0)
        self.learned_memory = request.learned_memory
        self.lasting = request.kind in ("actor", "group")
        self.engine_places = request.engine_places or request.kind == "group"
        self.pinned = request.pinned_to is not None
        only = request.nodes if request.pinned_to is None else (request.pinned_to,)
        self.only = None if only is None else dict.fromkeys(only)
        self.restricted = only is not None or bool(request.labels)
        self.streams = (
            request.kind == "task"
            and bool(self.need)
            and not (self.gpus or self.engine_places or self.pinned or self.learned_memory)
        )
        self.lines = 0
        self.heap: list[NodeEntry] = []
        self.seen_stamp = 0
        # Each with the table's version that it is true of.
        self.feasible = (-1, False)
        self.possible: tuple[int, deque[Node]] = (-1, deque())

    def allows(self, node: Node) -> bool:
        if self.only is not None and node.id not in self.only:
            return False
        return all(node.labels.get(name) == value for name, value in self.request.labels)

    def could_fit(self, node: Node) -> bool:
        """If the node were empty."""
        capacity = node.capacity
        return all(capacity.get(name, 0) >= amount for name, amount in self.need) and self.allows(node)

    def fits(self, node: Node) -> bool:
        room = node.room
        for name, amount in self.need:
            if room.get(name, 0) < amount:
                return False
        if self.gpus and not devices_fit(node.devices, self.gpus):
            return False
        if self.learned_memory and self.lacks_memory(node):
            return False
        return not self.restricted or self.allows(node)

    def lacks_memory(self, node: Node) -> bool:
        """A mere estimate never keeps a task off a node where it would be the only hungry one."""
        if not node.learned_memory or "memory" not in node.room:
            return False
        return node.learned_memory + self.learned_memory + self.amounts.get("memory", 0) > node.room["memory"]


class NodeTable:
    """Each shape keeps a heap of the nodes that fit it, and catches up only on those that have changed."""

    def __init__(self, node_key: Callable[[Node], Any], max_nodes: int) -> None:
        self.by_id: dict[str, Node] = {}
        self.capacity: Units = {}
        self.room: Units = {}
        # Counts changes to which nodes there are and how large.
        self.version = 0
        self._node_key = node_key
        self._max_nodes = max_nodes
        self._stamp = 0
        self._by_change: OrderedDict[Node, None] = OrderedDict()

    def put(self, node_id: str, capacity: Units, labels: dict[str, str]) -> Node:
        node = self.by_id.get(node_id)
        if node is None:
            if len(self.by_id) >= self._max_nodes:
                raise UserError(f"The limit of {self._max_nodes:,} nodes is reached. Raise max_nodes.")
            node = self.by_id[node_id] = Node(node_id)
            self._by_change[node] = None
        elif node.capacity == capacity and node.labels == labels:
            return node
        self._resize(node, capacity)
        node.labels = dict(labels)
        self.touch(node)
        return node

    def remove(self, node: Node) -> None:
        """Its bookings and foreign load must have been taken off."""
        self._resize(node, {})
        del self.by_id[node.id], self._by_change[node]
        node.entry, node.stamp = None, 0

    def _resize(self, node: Node, capacity: Units) -> None:
        for units in (node.room, self.room, self.capacity):
            add(units, node.capacity.items(), -1)
            add(units, capacity.items(), 1)
        for name in capacity:
            node.room.setdefault(name, 0)
        if capacity.get("GPU") != node.capacity.get("GPU"):
            gpus = min(capacity.get("GPU", 0), _MAX_DEVICES * UNIT)
            node.devices = [min(UNIT, gpus - start) for start in range(0, gpus, UNIT)]
            for task in node.tasks:
                task.devices = node.take_devices(task.line.shape.gpus) if task.line.shape.gpus else ()
        node.capacity = capacity
        self.version += 1

    def book(self, node: Node, need: Need, times: int) -> None:
        room, booked, all_room = node.room, node.booked, self.room
        for name, amount in need:
            amount *= times
            room[name] = room.get(name, 0) - amount
            all_room[name] = all_room.get(name, 0) - amount
            booked[name] = amount = booked.get(name, 0) + amount
            if amount > node.peak.get(name, 0):
                node.peak[name] = amount
        self.touch(node)

    def set_foreign(self, node: Node, foreign: Units) -> None:
        if foreign != node.foreign:
            for times, load in ((1, node.foreign), (-1, foreign)):
                for name, amount in load.items():
                    node.room[name] = node.room.get(name, 0) + times * amount
                    self.room[name] = self.room.get(name, 0) + times * amount
            node.foreign = foreign
            self.touch(node)

    def touch(self, node: Node) -> None:
        node.stamp = self._stamp = self._stamp + 1
        node.entry = None
        self._by_change.move_to_end(node)

    def allowed(self, shape: Shape) -> Iterable[Node]:
        """At least the nodes that the shape may use."""
        if shape.only is None:
            return self.by_id.values()
        return [self.by_id[node_id] for node_id in shape.only if node_id in self.by_id]

    def is_feasible(self, shape: Shape) -> bool:
        if shape.feasible[0] != self.version:
            feasible = bool(self.by_id) and all(
                self.capacity.get(name, 0) >= units for name, units in shape.need
            )
            if feasible and shape.request.kind != "group":
                feasible = any(map(shape.could_fit, self.allowed(shape)))
            shape.feasible = (self.version, feasible)
        return shape.feasible[1]

    def next_possible(self, shape: Shape) -> Iterator[Node]:
        """The nodes that could run it, each call going on where the last one stopped."""
        if shape.possible[0] != self.version:
            shape.possible = (self.version, deque(filter(shape.could_fit, self.allowed(shape))))
        possible = shape.possible[1]
        for _ in range(len(possible)):
            possible.rotate(-1)
            yield possible[-1]

    def first_with_room(self, shape: Shape) -> Node | None:
        heap = shape.heap
        if shape.seen_stamp != self._stamp:
            self._catch_up(shape)
        while heap:
            entry = heap[0]
            if entry[3].entry is entry:
                return entry[3]
            heapq.heappop(heap)
        return None

    def with_room(self, shape: Shape) -> Iterator[Node]:
        """Best first. Walks the heap in place, so no node may change meanwhile."""
        if self.first_with_room(shape) is None:
            return
        heap = shape.heap
        frontier = [(heap[0], 0)]
        while frontier:
            entry, index = heapq.heappop(frontier)
            if entry[3].entry is entry:
                yield entry[3]
            for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
                heapq.heappush(frontier, (heap[child], child))

    def entry_of(self, node: Node) -> NodeEntry:
        if node.entry is None:
            node.entry = (bool(node.devices), self._node_key(node), node.stamp, node)
        return node.entry

    def _catch_up(self, shape: Shape) -> None:
        heap, seen_stamp = shape.heap, shape.seen_stamp
        shape.seen_stamp = self._stamp
        if heap and (node := heap[0][3]).stamp == self._stamp == seen_stamp + 1:
            # The usual case: all that has happened is that the best node was given a task.
            if shape.fits(node):
                heapq.heapreplace(heap, self.entry_of(node))
            return
        changed: Iterable[Node] = reversed(self._by_change)
        if shape.only is not None and len(shape.only) < self._stamp - seen_stamp:
            changed = [node for node in self.allowed(shape) if node.stamp > seen_stamp]
        for node in changed:
            if node.stamp <= seen_stamp:
                break
            if shape.fits(node):
                heapq.heappush(heap, self.entry_of(node))
        if len(heap) > 2 * len(self.by_id) + 16:
            heap[:] = [entry for entry in heap if entry[3].entry is entry]
            heapq.heapify(heap)
