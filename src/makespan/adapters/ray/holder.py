"""Holds a process's tasks, reports them to the service, and releases each on its decision."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from makespan.adapters.process import JobProcess
from makespan.adapters.ray import private
from makespan.adapters.ray.entries import Entry
from makespan.adapters.ray.watcher import new_watcher
from makespan.client.link import Link
from makespan.model.decisions import Decision, Deferred, Loan, Placed
from makespan.model.errors import warn_once
from makespan.model.events import Event, Outcome, TaskCancelled, TaskFinished, TaskStarted
from makespan.model.job import ClientInfo
from makespan.trace.records.tasks import Completion, Dispatch

# A burst of submissions is reported whole, so that the service can order it.
_BURST_GAP_S = 0.002
_MAX_BURST_S = 0.015
# While nothing waits anywhere, news is not urgent.
_IDLE_DELAY_S = 0.025
_ANSWER_TIMEOUT_S = 1.0
# Nor is the end of a task that was sent ahead, until this part of the backlog has ended.
_BACKLOG_PART = 8
_BACKLOG_DELAY_S = 0.02


class Holder:
    """`lock` guards all entries. Ray's callbacks and finalisers never take it: they queue for the pump."""

    def __init__(self, process: JobProcess, *, is_driver: bool) -> None:
        settings = process.settings
        self.lock = threading.RLock()
        self.entries: dict[str, Entry] = {}
        self.waiting: dict[str, Entry] = {}
        self.connected = False
        # Called under the lock after each connection, for what the service must know before the tasks.
        self.introductions: list[Callable[[], None]] = []
        self._recorder = process.recorder
        self._watcher = new_watcher()
        self._chores: deque[Callable[[], None]] = deque()
        self._finished: deque[Entry] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._woken = False
        self._urgent = False
        self._backlog: set[Entry] = set()
        self._pump: threading.Thread | None = None
        self.closed = False
        # In a worker: what waits, by the task that submitted it.
        self._children: dict[str | None, dict[str, Entry]] | None = None if is_driver else {}
        self._answers: dict[str, tuple[threading.Event, list[str]]] = {}
        self._loan: Loan | None = None
        self._borrower: Entry | None = None
        self._burst: list[Entry] = []
        self._burst_began_s = 0.0
        self._added_since_pause = 0
        self._submits_singly = False
        # Why tasks go straight to Ray, or None while we hold them.
        self._bypass: str | None = "observe"
        self._link: Link | None = None
        if settings.service is not None:
            client = ClientInfo(
                job=settings.job,
                cluster=private.cluster_id(),
                name=settings.program,
                engine="ray",
                queue=settings.queue,
                priority=settings.priority,
                takes_unready_tasks=True,
                takes_loans=True,
            )
            self._link = Link(settings.service, client, self, warn=is_driver)
            self._bypass = None

    @property
    def reports(self) -> bool:
        return self._link is not None

    @property
    def holds(self) -> bool:
        return self._bypass is None

    def start(self) -> None:
        if self._link is not None:
            self._link.start()

    def send(self, event: Event) -> None:
        if self._link is not None:
            self._link.send(event)

    def flush(self) -> None:
        self._burst = []
        if self._link is not None:
            self._link.flush()

    def flush_soon(self) -> None:
        """Flush, without cutting a burst short."""
        if not self._burst and self._link is not None:
            self._link.flush()

    # From the program's threads

    def add(self, entry: Entry, *, start_because: str | None = None) -> None:
        """Take a new entry. With `start_because` it is charged to the job, but not held."""
        with self.lock:
            event = entry.event
            self.entries[event.task] = entry
            if self._pump is None:
                self._pump = threading.Thread(target=self._run_pump, name="makespan-pump", daemon=True)
                self._pump.start()
            if entry.released:
                self.send(event)
                self.send(TaskStarted(event.task))
                return
            self._added_since_pause += 1
            singly = self._submits_singly and self._added_since_pause == 1
            reason = self._bypass or start_because
            if singly and not (reason or self.waiting) and (loan := self._loan_for(entry)):
                # Ray first, and the books while it runs. The lent slot's last task must be reported before.
                earlier = len(self._finished)
                self._borrower = entry
                try:
                    self._release(entry, loan.node, "loan", "")
                except BaseException:  # also an interrupt: nobody will get its refs
                    self.finish(entry)
                    raise
                self._absorb(earlier)
                self.send(event)
                self.send(TaskStarted(event.task, entry.node))
                self._wake_pump()
                return
            self.send(event)
            if reason:
                self.start_now(entry, reason)
            else:
                self.waiting[event.task] = entry
                if self._children is not None:
                    self._children.setdefault(event.parent, {})[event.task] = entry
                self._burst.append(entry)
                if len(self._burst) == 1:
                    self._burst_began_s = time.monotonic()
                    self._urgent = True
                    self._wake.put(None)

    def ask(self, entry: Entry) -> str:
        """Add an entry and wait briefly for the service's answer. Returns why it must wait, if it must."""
        answered, reasons = self._answers[entry.event.task] = (threading.Event(), list[str]())
        try:
            self.add(entry)
            self.flush()
            if not entry.released:
                answered.wait(_ANSWER_TIMEOUT_S)
        finally:
            del self._answers[entry.event.task]
        return reasons[0] if reasons else ""

    def pause(self) -> None:
        """The program has stopped submitting to wait for something, so the burst is over."""
        if self._added_since_pause:
            self._submits_singly = self._added_since_pause == 1
            self._added_since_pause = 0
        if self._burst:
            with self.lock:
                self._absorb()
                if len(self._burst) == len(self.waiting) == 1:
                    self._borrow(self._burst[0])
                self.flush()

    def expose(self, entry: Entry) -> None:
        with self.lock:
            if not entry.submitted:
                if len(self.waiting) == 1 and self._burst == [entry]:
                    self._borrow(entry)
                entry.expose()

    def start_now(self, entry: Entry, reason: str, node: str | None = None) -> None:
        """Release without a decision, and tell the service so."""
        with self.lock:
            if not entry.released:
                self._release(entry, node, reason, "")
                self.send(TaskStarted(entry.event.task, entry.node))
                self._wake_pump()

    def start_all(self, reason: str) -> None:
        with self.lock:
            for entry in list(self.waiting.values()):
                self.start_now(entry, reason)

    def stop_holding(self, reason: str) -> None:
        """For good: a later connection does not undo it."""
        with self.lock:
            self._bypass = reason
            self.start_all(reason)

    def take_children(self, parent: str | None) -> list[Entry]:
        """Those that a task, or with None one of its threads, has left waiting."""
        with self.lock:
            return list(self._children.pop(parent, {}).values()) if self._children else []

    def withdraw(self, entry: Entry) -> None:
        """Ray has been told to cancel it. If it was waiting, it needs no slot."""
        with self.lock:
            if self._stop_waiting(entry):
                self.send(TaskCancelled(entry.event.task))
                entry.released = True
                entry.release(None)
                self.flush()

    def watch(self, entry: Entry, ref: Any) -> None:
        self._watcher.watch(ref, lambda _: self.finish(entry))

    def finish(self, entry: Entry) -> None:
        """Never blocks."""
        if entry.done_ns is None:
            entry.done_ns = time.time_ns()
            self._finished.append(entry)
            can_wait = entry in self._backlog and len(self._finished) * _BACKLOG_PART < len(self._backlog)
            self._wake_pump(urgent=not can_wait)

    def later(self, chore: Callable[[], None]) -> None:
        """Have the pump do something. Safe in a finaliser."""
        if not self.closed:
            self._chores.append(chore)
            self._wake_pump()

    def close(self) -> None:
        """After this no thread of ours calls Ray."""
        self.stop_holding("job-ended")
        self._watcher.close()
        with self.lock:
            self._absorb()
            self.closed = True
        self._wake.put(None)
        if self._link is not None:
            self._link.close()

    # From the link's thread

    def on_connected(self) -> None:
        with self.lock:
            if self.closed or self._link is None:
                return
            self._absorb()
            self._link.begin()
            self.connected = True
            if self._bypass == "no-service":
                self._bypass = None
            for introduce in self.introductions:
                introduce()
            for entry in self.entries.values():
                self.send(entry.event)
                if entry.released:
                    self.send(TaskStarted(entry.event.task, entry.node))
            self.flush()

    def on_decisions(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            if type(decision) is Placed:
                with self.lock:
                    if (entry := self.waiting.get(decision.task)) is not None:
                        if decision.ahead:
                            self._backlog.add(entry)
                        self._release(entry, decision.node, decision.place_reason, decision.wait_reason)
            elif type(decision) is Loan:
                self._loan = decision if decision.node is not None else None
                if self._loan is None and self._woken:
                    self._wake.put(None)  # someone may be waiting for the slots that we have freed
            elif type(decision) is Deferred and (answer := self._answers.get(decision.task)):
                answer[1].append(decision.wait_reason)
                answer[0].set()

    def on_lost(self) -> None:
        with self.lock:
            self.connected = False
            self._loan = None
            self._bypass = self._bypass or "no-service"
            self.start_all("no-service")

    # Under the lock

    def _release(self, entry: Entry, node: str | None, place_reason: str, wait_reason: str) -> None:
        decided_ns = time.time_ns()
        task = entry.event.task
        obeyed = entry.release(node)
        entry.released, entry.node = True, node
        self._stop_waiting(entry)
        if self._answers and (answer := self._answers.get(task)):
            answer[0].set()
        if entry.recorded:
            if node is not None and not obeyed:
                place_reason = "own-placement" if entry.event.nodes or entry.event.labels else "escaped"
            self._recorder.record(
                Dispatch(
                    task,
                    self._recorder.process,
                    decided_ns,
                    "service" if obeyed else "engine",
                    node if obeyed else None,
                    None,
                    wait_reason or None,
                    place_reason or None,
                    entry.engine_id(),
                )
            )

    def _stop_waiting(self, entry: Entry) -> bool:
        event = entry.event
        if self._children and (siblings := self._children.get(event.parent)):
            siblings.pop(event.task, None)
            if not siblings:
                del self._children[event.parent]
        return self.waiting.pop(event.task, None) is not None

    def _borrow(self, entry: Entry) -> None:
        """Start a lone task on the lent slot, without a round trip."""
        if loan := self._loan_for(entry):
            self._borrower = entry
            self.start_now(entry, "loan", loan.node)

    def _loan_for(self, entry: Entry) -> Loan | None:
        loan, event = self._loan, entry.event
        if (
            loan is None
            or (self._borrower is not None and self._borrower.done_ns is None)
            or event.kind != "task"
            or entry.released
            or event.engine_places
            or event.nodes
            or event.labels
            or event.queue
            or not entry.inputs_done()
            or event.input_bytes
            or any(amount > loan.resources.get(name, 0) for name, amount in event.resources.items())
        ):
            return None
        return loan

    def _absorb(self, count: int | None = None) -> None:
        """Take in the results that have arrived, or the first of them."""
        for _ in range(len(self._finished) if count is None else count):
            if not self._finished:
                return  # a finaliser on this thread has taken them in
            entry = self._finished.popleft()
            task = entry.event.task
            if self.entries.pop(task, None) is None:
                continue
            self._stop_waiting(entry)
            self._backlog.discard(entry)
            output_bytes = entry.settle()
            outcome: Outcome = "ok"
            error = None
            if entry.failure is not None:
                error = entry.failure[0].lower().replace("_", " ")
                outcome = "cancelled" if error == "task cancelled" else "failed"
                for bell in entry.bells or ():
                    bell.ring()
            self.send(TaskFinished(task, outcome, entry.node, output_bytes))
            if entry.recorded and entry.event.kind != "actor" and entry.done_ns is not None:
                # A generator's error is among its items, where only the attempt sees it.
                known = None if outcome == "ok" and entry.event.kind == "generator" else outcome
                self._recorder.record(Completion(task, self._recorder.process, entry.done_ns, known, error))

    # The pump

    def _wake_pump(self, *, urgent: bool = True) -> None:
        if not self._woken or (urgent and not self._urgent):
            self._woken, self._urgent = True, urgent or self._urgent
            self._wake.put(None)

    def _run_pump(self) -> None:
        while not self.closed:
            self._wake.get()
            if not self.waiting and (self._loan is not None or not self.connected):
                self._linger(_IDLE_DELAY_S)
            elif not self._urgent:
                self._linger(_BACKLOG_DELAY_S)
            self._await_end_of_burst()
            self._woken = self._urgent = False
            try:
                self._pump_once()
            except Exception as error:
                warn_once("ray-pump", f"the Ray adapter failed ({error!r}). Ray schedules the rest itself.")
                self.stop_holding("adapter-failed")

    def _linger(self, timeout_s: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wake.get(timeout=timeout_s)

    def _await_end_of_burst(self) -> None:
        seen = 0
        while len(self._burst) > seen and time.monotonic() - self._burst_began_s < _MAX_BURST_S:
            seen = len(self._burst)
            time.sleep(_BURST_GAP_S)

    def _pump_once(self) -> None:
        with self.lock:
            if self.closed:
                return
            self._absorb()
            while self._chores:
                self._chores.popleft()()
            self._burst = []
        if self._link is not None:
            self._link.flush()
