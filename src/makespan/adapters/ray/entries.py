"""What the holder keeps track of: a task, actor or placement group that the service knows about."""

from typing import Any

from makespan.adapters.ray import private
from makespan.model.events import TaskSubmitted


class Entry:
    """Three steps, of which the first two may coincide: Ray knows it, it is released, it is done.

    Between the first two a gate holds it back, so the service still decides when it runs but not where.
    """

    __slots__ = ("bells", "done_ns", "event", "failure", "node", "released", "submitted", "was_read")
    # Whether the run has it as a task.
    recorded = True

    def __init__(self, event: TaskSubmitted) -> None:
        self.event = event
        self.submitted = False
        self.released = False
        self.node: str | None = None
        self.done_ns: int | None = None
        self.failure: tuple[str, Any] | None = None
        # Whether the program has looked at its result, or passed it on.
        self.was_read = False
        self.bells: list[Bell] | None = None

    def release(self, node: str | None) -> bool:
        """Let it run. True if it goes to `node` because we said so."""
        return False

    def expose(self) -> None:
        """Make it known to Ray, because its id is needed."""

    def engine_id(self) -> str | None:
        return None

    def settle(self) -> int | None:
        """It is done: let go of its results, and return their size if they lie in the object store."""
        return None

    def inputs_done(self) -> bool:
        return True

    def mark_submitted(self) -> None:
        self.submitted = True
        for bell in self.bells or ():
            bell.count_down()


class Bell:
    """Wakes a thread that is blocked in Ray, once enough entries are submitted or one has failed."""

    __slots__ = ("gate", "remaining")

    def __init__(self, remaining: int) -> None:
        self.gate = private.Gate()
        self.remaining = remaining

    def count_down(self) -> None:
        self.remaining -= 1
        if self.remaining == 0:
            self.gate.open()

    def ring(self) -> None:
        if self.remaining > 0:
            self.remaining = 0
            self.gate.open()


class OutsideInput(Entry):
    """An unfinished input that is not a task of ours, such as an actor's reply. It needs no resources."""

    __slots__ = ("ref",)
    recorded = False

    def __init__(self, ref: Any) -> None:
        super().__init__(TaskSubmitted(ref.hex(), "(input)", {}))
        self.ref = ref
        self.submitted = self.released = True

    def settle(self) -> int | None:
        self.ref = None
        return None
