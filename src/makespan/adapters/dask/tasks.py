"""A Dask task in our terms."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask._task_spec import Alias, DataNode, NestedContainer, TaskRef

from makespan.adapters.fingerprint import fingerprint
from makespan.model.decisions import Placed
from makespan.model.events import Resources

if TYPE_CHECKING:
    from makespan.adapters.dask.job import Job

MAX_PRIORITY = 1_000_000
_MAX_ARGUMENTS = 32
# Dask lets a worker have an infinite amount, for which the service would cut the job off.
_MAX_AMOUNT = 1e18
_ONE_THREAD = {"CPU": 1.0}


@dataclass(slots=True, eq=False)
class Task:
    ts: Any
    job: "Job"
    # Dask reuses a key when the same call is made again, so the run has ids of its own.
    id: str
    function: str
    parent: "Task | None" = None
    trace: str | None = None
    # From `makespan.options`.
    priority: int | None = None
    queue: str | None = None
    fingerprint: str = ""
    ready_ns: int | None = None
    done: bool = False

    # Its id at the service, while the service knows it. A task that must wait again gets a new one.
    ticket: str | None = None
    tickets: int = 0
    # The ticket under which the service remembers its result.
    result_ticket: str | None = None
    allowed_nodes: tuple[str, ...] | None = None
    # How often the nodes had changed when the ticket was submitted.
    nodes_seen: int = 0
    # The service's decision, until the task leaves the worker that it names.
    decision: Placed | None = None
    # Where the service believes that it runs.
    node: str | None = None
    # The service has had its say, so Dask places it from here on.
    released: bool = False
    # Whether the worker that it was sent to records the attempt.
    watched: bool = False

    def total_priority(self) -> int | None:
        """Dask's priority plus ours. Dask's may be a fraction, which is rounded away from zero."""
        own = max(-MAX_PRIORITY, min(MAX_PRIORITY, -self.ts.priority[0])) if self.ts.priority else 0
        if not own:
            return self.priority
        total = int(math.copysign(math.ceil(abs(own)), own)) + (self.priority or 0)
        return max(-MAX_PRIORITY, min(MAX_PRIORITY, total))

    def resources(self) -> Resources:
        needs = self.ts.resource_restrictions
        return {**_ONE_THREAD, **custom_resources(needs)} if needs else _ONE_THREAD


def custom_resources(amounts: Mapping[str, float]) -> Resources:
    """Dask's resources are all abstract, even ones that are called CPU or memory."""
    return {
        f"dask:{name}" if name in ("CPU", "memory") else str(name): min(float(amount), _MAX_AMOUNT)
        for name, amount in amounts.items()
    }


def call_fingerprint(ts: Any, find: Callable[[object], Task | None]) -> str:
    """Keys hold tokens that change between runs, so use a block's index or else the call's arguments."""
    if type(ts.key) is tuple:
        return fingerprint(ts.key[1:], {})
    spec = ts.run_spec
    if not hasattr(spec, "has_subgraph") or spec.has_subgraph():
        return ""

    def plain(value: Any, depth: int = 2) -> object:
        if isinstance(value, TaskRef | Alias):  # stands for the call that made it
            source = find(value.target if isinstance(value, Alias) else value.key)
            return source and source.fingerprint
        if isinstance(value, DataNode):
            return value.value
        if isinstance(value, NestedContainer) and depth:
            return [plain(item, depth - 1) for item in value.args[:_MAX_ARGUMENTS]]
        return value

    arguments = [plain(value) for value in spec.args[:_MAX_ARGUMENTS]]
    return fingerprint(arguments, {name: plain(value) for name, value in spec.kwargs.items()})


def inputs_first(tasks: Iterable[Task]) -> Iterator[Task]:
    """In Dask's own order of preference, except that no task comes before one that it depends on."""
    unseen = {task.ts: task for task in sorted(tasks, key=lambda task: task.ts.priority or ())}
    for first in list(unseen):
        if first not in unseen:
            continue
        path = [(unseen.pop(first), iter(first.dependencies))]
        while path:
            task, inputs = path[-1]
            for ts in inputs:
                if ts in unseen:
                    path.append((unseen.pop(ts), iter(ts.dependencies)))
                    break
            else:
                path.pop()
                yield task
