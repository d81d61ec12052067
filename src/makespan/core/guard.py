"""Stands between the core and a policy, so that no fault of the policy's can stop a job."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

from makespan.core.nodes import Node, NodeTable, Shape
from makespan.core.state import Task
from makespan.model.policy import Policy
from makespan.model.status import Counters

# Sorts after every key that `_comparable` makes.
_LAST = ((2, 0),)


class NodeChoice:
    """The `Candidates` for one task."""

    __slots__ = ("_first", "_may_use", "_shape", "_table")

    def __init__(
        self, table: NodeTable, shape: Shape, first: Node, may_use: Callable[[Node], bool] | None = None
    ) -> None:
        self._table = table
        self._shape = shape
        self._first = first
        self._may_use = may_use

    def __iter__(self) -> Iterator[Node]:
        yield self._first
        for node in self._table.with_room(self._shape):
            if node is not self._first and (self._may_use is None or self._may_use(node)):
                yield node

    def get(self, node_id: str) -> Node | None:
        node = self._table.by_id.get(node_id)
        if node is None or not self._shape.fits(node):
            return None
        return node if self._may_use is None or self._may_use(node) else None

    def including_busy(self) -> Iterator[Node]:
        return filter(self._shape.could_fit, self._table.allowed(self._shape))


class GuardedPolicy:
    def __init__(self, policy: Policy, name: str, counters: Counters) -> None:
        self.name = name or f"{type(policy).__module__}:{type(policy).__qualname__}"
        self.sends_ahead = bool(getattr(policy, "sends_ahead", False))
        self.lends_slots = bool(getattr(policy, "lends_slots", False))
        self.gathers_bursts = bool(getattr(policy, "gathers_bursts", False))
        # The first fault of each kind, and whether there has been any since this was last reset.
        self.faults: dict[str, str] = {}
        self.has_failed = False
        self._reported = 0
        self._counters = counters
        self._task_key = _own_method(policy, "task_key")
        self._node_key = _own_method(policy, "node_key")
        self._place = _own_method(policy, "place")
        # Checking keys costs about as much as the rest of a decision.
        self._checks_keys = not type(policy).__module__.startswith("makespan.policies.")

    def task_key(self, task: Task) -> Any:
        return 0 if self._task_key is None else self._key(self._task_key, task, "task_key")

    def node_key(self, node: Node) -> Any:
        if self._node_key is None:
            return (node.load, node.given)
        return self._key(self._node_key, node, "node_key")

    def _key(self, method: Callable[..., Any], subject: object, method_name: str) -> Any:
        try:
            return _comparable(method(subject)) if self._checks_keys else method(subject)
        except (Exception, SystemExit) as error:
            self.overrule(method_name, f"failed in {method_name} ({_describe(error)})")
            return _LAST

    def place(
        self, task: Any, table: NodeTable, shape: Shape, first: Node, may_use: Callable[[Node], bool] | None
    ) -> Node | None:
        """A node that could run the task, though perhaps not now. None if the policy was overruled."""
        if self._place is None:
            return first
        try:
            chosen = self._place(task, NodeChoice(table, shape, first, may_use))
            if chosen is None or chosen is first:
                return first
            node_id = chosen if isinstance(chosen, str) else chosen.id
            node = table.by_id.get(node_id)
        except (Exception, SystemExit) as error:
            self.overrule("place", f"failed in place ({_describe(error)})")
            return None
        if node is None or not shape.could_fit(node):
            self.overrule("node", f"chose node {node_id!r}, which cannot run {task.function or 'the task'}")
            return None
        return node

    def overrule(self, kind: str, what: str) -> None:
        self._counters.policy_errors += 1
        self.has_failed = True
        self.faults.setdefault(kind, f"The policy {self.name} {what}. It is overruled whenever that happens.")

    def take_reports(self) -> list[str]:
        reports = list(self.faults.values())[self._reported :]
        self._reported = len(self.faults)
        return reports


def _own_method(policy: Policy, name: str) -> Callable[..., Any] | None:
    method = getattr(policy, name, None)
    return None if getattr(method, "__func__", None) is getattr(Policy, name) else method


def _comparable(key: object) -> tuple[tuple[int, float | str], ...]:
    """Any two of these compare without an error, which a heap relies on."""
    parts: list[tuple[int, float | str]] = []
    for part in key if isinstance(key, tuple | list) else (key,):
        if isinstance(part, str):
            parts.append((1, str(part)))
        elif isinstance(part, tuple | list):
            parts.extend(_comparable(part))
        elif (number := part if type(part) is int else float(part)) == number:  # type: ignore[arg-type]
            parts.append((0, number))
        else:
            raise ValueError("the key is NaN")
    return tuple(parts)


def _describe(error: BaseException) -> str:
    text = traceback.format_exception_only(error)[-1].strip()[:500]
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return text if frame.f_code.co_filename == __file__ else f"{text}, at {frame.f_code.co_filename}:{line}"
