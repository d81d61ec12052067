"""One client's tasks, as the service sees them. Everything here runs on the scheduler's event loop."""

import itertools
from collections.abc import Callable
from typing import Any

from makespan.adapters.dask.hooks import Hooks
from makespan.adapters.dask.recording import Recording
from makespan.adapters.dask.tasks import Task, inputs_first
from makespan.client.link import Link
from makespan.model import events
from makespan.model.decisions import Decision, Placed
from makespan.model.job import ClientInfo, Endpoint

Post = Callable[..., None]
"""Calls a function on the event loop soon, from any thread."""


class Job:
    """Dask's state is the truth. `touch` a task when it changes, and the service is told the difference."""

    def __init__(self, info: ClientInfo, program: str, hooks: Hooks, post: Post) -> None:
        self.info = info
        self.program = program
        self.recording: Recording | None = None
        self.tasks: dict[object, Task] = {}
        # Whether ready tasks wait for the service, as they do while the first connection is made.
        self.holding = False
        self._hooks = hooks
        self._post = post
        self._link: Link | None = None
        self._connected = False
        self._nodes: dict[str, events.NodeUp] = {}
        self._node_changes = 0
        self._by_ticket: dict[str, Task] = {}
        self._touched: dict[Task, None] = {}
        # Ready tasks that no worker can run. They are offered again when the workers change.
        self._misfits: dict[Task, None] = {}
        self._flush_posted = False
        self._order = itertools.count()
        self._ids = itertools.count(1)

    def connect(self, service: Endpoint) -> None:
        self.holding = True
        self._link = Link(service, self.info, self)
        self._link.start()

    def close(self) -> Link | None:
        """Give Dask what is held. Returns the link, since closing it may block."""
        link, self._link = self._link, None
        self._fall_back()
        return link

    def new_id(self) -> str:
        return self.recording.new_id() if self.recording else str(next(self._ids))

    def holds(self, task: Task) -> bool:
        return self.holding and not task.released and self._hooks.can_hold(task.ts)

    def touch(self, task: Task) -> None:
        if self._connected:
            self._touched[task] = None
            self._flush_soon()

    def set_nodes(self, nodes: dict[str, events.NodeUp]) -> None:
        before, self._nodes = self._nodes, nodes
        for address in before:
            if address not in nodes:
                self._send(events.NodeDown(address))
        for address, node in nodes.items():
            if before.get(address) != node:
                self._send(node)
        if _abilities(before) == _abilities(nodes):
            return  # the reserve may come and go every few tasks, and what follows visits them all
        self._node_changes += 1
        misfits, self._misfits = self._misfits, {}
        for task in list(self._by_ticket.values()):
            if not (task.released or task.done or task.ts.state == "processing") and (
                task in misfits or task.allowed_nodes != self._hooks.allowed_workers(task.ts)
            ):
                self._withdraw(task)

    def on_computed(self, task: Task, node: str, run_ns: int | None) -> None:
        size_bytes = max(0, task.ts.nbytes)
        if run_ns is not None:
            self._send(
                events.TaskMeasured(
                    task.ticket or task.id, task.function, task.fingerprint, run_ns, node, size_bytes
                )
            )
        if task.ticket is not None:
            task.result_ticket = task.ticket
            self._end_ticket(task, "ok", node, size_bytes)
        task.released = False

    def on_rescheduled(self, task: Task) -> None:
        """It waits for the service again. What follows it is submitted when ready, and so only once more."""
        task.released = False
        self._withdraw(task, resubmit=False)

    def on_dropped(self, task: Task) -> None:
        if task.result_ticket is not None and self._link is not None:
            self._link.send(events.ResultDropped(task.result_ticket))
            task.result_ticket = None

    def on_seceded(self, task: Task) -> None:
        if task.ticket is not None and task.node is not None:
            self._send(events.TaskBlocked(task.ticket))

    def on_connected(self) -> None:
        self._post(self._report_all)

    def on_decisions(self, decisions: list[Decision]) -> None:
        self._post(self._obey, decisions)

    def on_lost(self) -> None:
        self._post(self._fall_back)

    def _report_all(self) -> None:
        if self._link is None:
            return
        self._forget_tickets()
        self._link.begin()
        self.holding = self._connected = True
        for node in self._nodes.values():
            self._send(node)
        unfinished = [task for task in self.tasks.values() if not task.done]
        self._hooks.decide_again(task.ts for task in unfinished if task.ts.state == "queued")
        for task in unfinished:
            self.touch(task)

    def _fall_back(self) -> None:
        held = [task.ts for task in self.tasks.values() if self.holds(task)]
        self.holding = self._connected = False
        self._forget_tickets()
        self._hooks.decide_again(ts for ts in held if ts.state == "no-worker")

    def _forget_tickets(self) -> None:
        self._by_ticket.clear()
        self._touched.clear()
        self._misfits.clear()
        for task in self.tasks.values():
            task.ticket = task.result_ticket = task.node = None
            task.released = False

    def _obey(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            if type(decision) is not Placed:
                continue
            task = self._by_ticket.get(decision.task)
            if task is None:
                self._send(events.TaskFinished(decision.task, "cancelled"))
            elif task.ts.state == "no-worker" and self.holds(task):
                self._place(task, decision)
            elif task.ts.state == "processing":  # Dask was first, and the service is being told
                self.touch(task)
            else:  # an input is being computed again: give the slot back, and ask anew once it is ready
                self._end_ticket(task, "cancelled")

    def _place(self, task: Task, decision: Placed) -> None:
        # Without a node, Dask would give every such task to the first worker that comes.
        if decision.node is None and not self._can_run(task):
            self._misfits[task] = None
        elif decision.node is None and task.nodes_seen != self._node_changes:
            self._withdraw(task)  # it may have been decided before that worker came
        else:
            task.released, task.decision, task.node = True, decision, decision.node
            self._hooks.place(task.ts, decision.node)
            if task.ts.state != "processing":
                self.touch(task)
            elif not decision.ahead:
                self._hooks.hurry(task.ts.processing_on.address)

    def _can_run(self, task: Task) -> bool:
        """By the nodes that the service has been told of, since it is a change in them that ends the wait."""
        needs = {"CPU": 1.0} if task.ts.loose_restrictions else task.resources()
        nodes = filter(None, map(self._nodes.get, self._hooks.able_workers(task.ts)))
        return any(all(node.resources.get(name, 0) >= needs[name] for name in needs) for node in nodes)

    def _withdraw(self, first: Task, *, resubmit: bool = True) -> None:
        """Submit a task anew, and all that waits for it, which the service would otherwise let go."""
        tasks = [first]
        while tasks:
            task = tasks.pop()
            if task.ticket is not None:
                self._end_ticket(task, "cancelled")
                if resubmit:
                    self.touch(task)
                waiting = (self.tasks.get(ts.key) for ts in task.ts.dependents if ts.state == "waiting")
                tasks += filter(None, waiting)

    def _send(self, event: events.Event) -> None:
        if self._connected and self._link is not None:
            self._link.send(event)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_posted:
            self._flush_posted = True
            self._post(self._flush)

    def _flush(self) -> None:
        while self._touched:
            touched, self._touched = self._touched, {}
            for task in touched:
                if task.done:
                    self._end_ticket(task, "failed" if task.ts.state == "erred" else "cancelled")
                    task.released = False
            for task in inputs_first(task for task in touched if not task.done):
                self._settle(task)
        self._flush_posted = False
        if self._link is not None:
            self._link.flush()

    def _settle(self, task: Task) -> None:
        ts = task.ts
        if ts.state == "processing":
            ticket = task.ticket or self._submit(task)
            task.released = True
            if task.node != ts.processing_on.address:
                task.node = ts.processing_on.address
                self._send(events.TaskStarted(ticket, task.node))
                if ts in ts.processing_on.long_running:
                    self.on_seceded(task)
        elif ts.state == "waiting":
            if task.released:
                self._withdraw(task)
                task.released = False
            if task.ticket is None and all(self._ticket_of(each) for each in ts.waiting_on or ()):
                self._submit(task)
        elif not self.holds(task):
            self._end_ticket(task, "cancelled")
        elif task.ticket is None:
            self._submit(task)

    def _ticket_of(self, ts: Any) -> str | None:
        task = self.tasks.get(ts.key)
        return task.ticket or task.result_ticket if task else None

    def _submit(self, task: Task) -> str:
        ts = task.ts
        deps, input_bytes = [], dict[str, int]()
        for dependency in ts.dependencies:
            if ticket := self._ticket_of(dependency):
                deps.append(ticket)
            else:  # scattered, or another client's
                for ws in dependency.who_has or ():
                    input_bytes[ws.address] = input_bytes.get(ws.address, 0) + max(0, dependency.nbytes)
        task.tickets += 1
        task.ticket = task.id if task.tickets == 1 else f"{task.id}#{task.tickets}"
        task.allowed_nodes, task.nodes_seen = self._hooks.allowed_workers(ts), self._node_changes
        self._by_ticket[task.ticket] = task
        self._send(
            events.TaskSubmitted(
                task.ticket,
                task.function,
                task.resources(),
                tuple(deps),
                task.fingerprint,
                priority=task.total_priority(),
                queue=task.queue,
                parent=task.parent.ticket if task.parent else None,
                nodes=task.allowed_nodes,
                order=next(self._order),
                input_bytes=input_bytes or None,
            )
        )
        return task.ticket

    def _end_ticket(
        self, task: Task, outcome: events.Outcome, node: str | None = None, size_bytes: int | None = None
    ) -> None:
        if task.ticket is not None:
            self._send(events.TaskFinished(task.ticket, outcome, node, size_bytes))
            del self._by_ticket[task.ticket]
            task.ticket = task.node = None


def _abilities(nodes: dict[str, events.NodeUp]) -> dict[str, events.Resources]:
    """What decides whether a task fits a node. Every task takes one thread, however many there are."""
    return {
        address: {**node.resources, "CPU": min(1.0, node.resources["CPU"])} for address, node in nodes.items()
    }
