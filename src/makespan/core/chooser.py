"""Lets a policy choose among a classic connection's nodes, where nothing is ever used up."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from sortedcontainers import SortedList

from makespan.core.amounts import Need, to_units
from makespan.core.guard import GuardedPolicy
from makespan.core.nodes import Node, NodeTable, Request, Shape
from makespan.core.state import NO_INPUTS
from makespan.model.events import Resources
from makespan.model.policy import Policy
from makespan.model.status import Counters

_MAX_SHAPES = 64
_NODES_TO_TRY = 64


class _Question(NamedTuple):
    """The `TaskView` of a request that names only resources."""

    resources: Resources
    sequence: int
    id: str = ""
    function: str = ""
    kind: str = "task"
    depth: int = 0
    estimate_ns: int = 0
    rank_ns: int = 0
    retained_bytes: int = 0
    input_bytes: Mapping[str, int] = NO_INPUTS


class NodeChooser:
    def __init__(self, policy: Policy, max_nodes: int = 100_000) -> None:
        self._policy = GuardedPolicy(policy, "", Counters())
        self._table = NodeTable(self._policy.node_key, max_nodes)
        self._max_nodes = max_nodes
        self._shapes: OrderedDict[Need, Shape] = OrderedDict()
        self._any = Shape(Request(()))
        # A client refreshes a node by removing and adding it, which must not reset its count.
        self._given_before: OrderedDict[int, int] = OrderedDict()
        # For each resource, (amount, node id) of the nodes that have it.
        self._by_amount: dict[str, SortedList] = {}
        self._sequence = itertools.count()

    def add(self, node_id: int, resources: Resources) -> None:
        capacity = to_units(resources)
        self.remove(node_id)
        node = self._table.put(str(node_id), capacity, {})
        for name, amount in capacity.items():
            if name not in self._by_amount:
                self._by_amount[name] = SortedList()
            self._by_amount[name].add((amount, node.id))
        node.given += self._given_before.pop(node_id, 0)
        self._table.first_with_room(self._any)  # indexes it now, so that no request pays for all nodes

    def remove(self, node_id: int) -> None:
        if (node := self._table.by_id.get(str(node_id))) is not None:
            for name, amount in node.capacity.items():
                self._by_amount[name].remove((amount, node.id))
                if not self._by_amount[name]:
                    del self._by_amount[name]
            self._table.remove(node)
            self._given_before[node_id] = node.given
            if len(self._given_before) > self._max_nodes:
                self._given_before.popitem(last=False)

    def choose(self, resources: Resources) -> int | None:
        shape = self._shape(tuple(to_units(resources).items()))
        first = self._first(shape)
        if first is None:
            return None
        question = _Question(resources, next(self._sequence))
        node = self._policy.place(question, self._table, shape, first, None) or first
        node.given += 1
        self._table.touch(node)
        return int(node.id)

    def take_reports(self) -> list[str]:
        return self._policy.take_reports()

    def _first(self, shape: Shape) -> Node | None:
        """A request for memory is seldom made twice, so it gets an index of its own only as a last resort."""
        table = self._table
        if not shape.seen_stamp:
            best = table.first_with_room(self._any)
            if best is None or shape.fits(best):
                return best
            count, name = min((self._count_with(name, amount), name) for name, amount in shape.need)
            if count <= _NODES_TO_TRY:
                largest = self._by_amount[name][-count:] if count else ()
                fitting = filter(shape.fits, (table.by_id[node_id] for _, node_id in largest))
                return min(fitting, key=table.entry_of, default=None)
            for node in itertools.islice(table.with_room(self._any), _NODES_TO_TRY):
                if shape.fits(node):
                    return node
        return table.first_with_room(shape)

    def _count_with(self, name: str, amount: int) -> int:
        amounts = self._by_amount.get(name)
        return 0 if amounts is None else len(amounts) - amounts.bisect_left((amount, ""))

    def _shape(self, need: Need) -> Shape:
        if need not in self._shapes:
            self._shapes[need] = Shape(Request(need))
            if len(self._shapes) > _MAX_SHAPES:
                self._shapes.popitem(last=False)
        self._shapes.move_to_end(need)
        return self._shapes[need]
