"""What an adapter tells the scheduler. These are the core's input and the wire's payload alike.

They travel as arrays, so a field may only ever be appended, with a default. Task ids are unique within
a job and node ids within a cluster. Any event may arrive late or twice.
"""

from typing import Literal

import msgspec

Resources = dict[str, float]
"""Amounts by name: `CPU`, `GPU`, `memory` (bytes) and any custom resource."""

TaskKind = Literal["task", "generator", "actor", "group"]
Outcome = Literal["ok", "failed", "cancelled"]


class _Event(msgspec.Struct, array_like=True, gc=False):
    pass


class NodeUp(_Event, tag="node"):
    """A node was added or changed. `resources` are its totals."""

    node: str
    resources: Resources
    labels: dict[str, str] = {}
    host: str = ""


class NodeDown(_Event, tag="node-down"):
    node: str


class NodeUsage(_Event, tag="node-usage"):
    """What the engine says is free, which reveals other programs' load. It lags by up to a second."""

    node: str
    available: Resources


class TaskSubmitted(_Event, tag="submit"):
    """A task is held until it is placed. Unknown ids in `deps` count as finished."""

    task: str
    function: str
    resources: Resources
    deps: tuple[str, ...] = ()
    # A digest of the small arguments, or "" if there are none.
    fingerprint: str = ""
    # Actors and placement groups hold their resources until they are reported finished.
    kind: TaskKind = "task"
    # Added to the job's priority; higher runs first. None inherits the parent's.
    priority: int | None = None
    queue: str | None = None
    parent: str | None = None
    # Only these nodes may run it.
    nodes: tuple[str, ...] | None = None
    # Only nodes with these labels may run it.
    labels: dict[str, str] | None = None
    # The user chose a placement, so the service decides only when it starts.
    engine_places: bool = False
    # The engine's own preference among equals, lowest first. By default the order of submission.
    order: float | None = None
    # Bytes of inputs by node, besides the results of `deps`.
    input_bytes: dict[str, int] | None = None
    # The submitter is waiting: answer with `Deferred` if it cannot be placed in this round.
    answer_now: bool = False


class TaskStarted(_Event, tag="start"):
    """A submitted task went to the engine without a decision, or runs elsewhere than decided.

    That covers a lent slot, a task that could be held no longer, and a report after a reconnect.
    """

    task: str
    node: str | None = None


class TaskBlocked(_Event, tag="block"):
    """A running task waits for others and has given its CPUs back. Any client of the job may say so."""

    task: str


class TaskResumed(_Event, tag="resume"):
    task: str


class TaskFinished(_Event, tag="finish"):
    """Frees the task's booking and lets its dependents run, whatever the outcome.

    With `output_bytes`, the result's place and size are remembered until `ResultDropped`.
    """

    task: str
    outcome: Outcome = "ok"
    node: str | None = None
    output_bytes: int | None = None


class TaskCancelled(_Event, tag="cancel"):
    task: str


class ResultDropped(_Event, tag="drop"):
    """No task submitted from now on will depend on this result."""

    task: str


class TaskMeasured(_Event, tag="measure"):
    """What a successful attempt cost. It feeds the estimates, and may come before or after the finish."""

    task: str
    function: str
    fingerprint: str
    run_ns: int
    node: str | None = None
    output_bytes: int | None = None
    peak_memory_bytes: int | None = None


Event = (
    NodeUp
    | NodeDown
    | NodeUsage
    | TaskSubmitted
    | TaskStarted
    | TaskBlocked
    | TaskResumed
    | TaskFinished
    | TaskCancelled
    | ResultDropped
    | TaskMeasured
)
