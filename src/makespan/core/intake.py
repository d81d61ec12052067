"""Turns clients' events into state. Each is checked before it changes anything."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from makespan.core import foreign
from makespan.core.ahead import Ahead
from makespan.core.amounts import MAX_AMOUNT, to_units
from makespan.core.claims import end_lapses, expect_refill
from makespan.core.forecast import Forecast, with_learned_memory
from makespan.core.ledger import Ledger
from makespan.core.nodes import Node, Request, Shape
from makespan.core.state import (
    DONE,
    EARLY,
    READY,
    RUNNING,
    WAITING,
    Client,
    Cluster,
    Job,
    Member,
    Queue,
    Task,
)
from makespan.model import events
from makespan.model.config import DEFAULT_QUEUE, QueueConfig, SchedulerConfig
from makespan.model.errors import UserError

# Moving less than this costs no more than starting a task does.
_LARGE_BYTES = 100_000
_MAX_RESULTS = 1_000_000
_MAX_BLOCKED_EARLY = 10_000
_MAX_WRITTEN_SHAPES = 4096


class Intake:
    def __init__(self, config: SchedulerConfig, ledger: Ledger, forecast: Forecast, ahead: Ahead) -> None:
        self.live_tasks = 0
        self._config = config
        self._ledger = ledger
        self._forecast = forecast
        self._ahead = ahead
        self._sequence = itertools.count()
        self.handlers: dict[type, Callable[[Client, Any], None]] = {
            events.NodeUp: self._node_up,
            events.NodeDown: self._node_down,
            events.NodeUsage: self._node_usage,
            events.TaskSubmitted: self._submitted,
            events.TaskStarted: self._started,
            events.TaskBlocked: self._blocked,
            events.TaskResumed: self._resumed,
            events.TaskFinished: self._finished,
            events.TaskCancelled: self._cancelled,
            events.ResultDropped: self._dropped,
            events.TaskMeasured: self._measured,
        }

    def member(self, job: Job, queue_name: str | None) -> Member:
        name = queue_name if queue_name is not None and queue_name in self._config.queues else DEFAULT_QUEUE
        if name not in job.members:
            queues = job.cluster.queues
            if name not in queues:
                queues[name] = Queue(name, self._config.queues.get(name, QueueConfig()), job.cluster)
            job.members[name] = Member(job, queues[name])
        return job.members[name]

    def check_queue(self, client: Client, name: str | None) -> None:
        queues = self._config.queues
        if queues and name not in (None, DEFAULT_QUEUE) and name not in queues:
            known = ", ".join(queues)
            self._ledger.notify(
                client, f"The service has no queue {name!r:.100} (it has {known}), so 'default' is used."
            )

    def _node_up(self, client: Client, event: events.NodeUp) -> None:
        client.job.cluster.nodes.put(event.node, to_units(event.resources), event.labels).host = event.host

    def _node_down(self, client: Client, event: events.NodeDown) -> None:
        """The engine retries its tasks where it likes, so they stay charged to their jobs."""
        cluster = client.job.cluster
        if (node := cluster.nodes.by_id.get(event.node)) is None:
            return
        tasks = list(node.tasks)
        for task in tasks:
            self._ledger.start(task, None)
        if node.reserved is not None:
            self._ledger.end_claims(node.reserved)
        foreign.set_foreign(cluster, node, {})
        foreign.set_absent(cluster, node, {})
        cluster.nodes.remove(node)
        for task in tasks:
            if task.state == RUNNING and _fits_no_node(task):
                self._ledger.pass_on(task)
        cluster.had_nodes_ns = self._ledger.now_ns

    def _node_usage(self, client: Client, event: events.NodeUsage) -> None:
        cluster = client.job.cluster
        available = to_units(event.available)
        if (node := cluster.nodes.by_id.get(event.node)) is not None:
            foreign.reconcile(cluster, node, available, self._ledger.now_ns)

    def _submitted(self, client: Client, event: events.TaskSubmitted) -> None:
        job, ledger = client.job, self._ledger
        tasks = job.tasks
        if event.task in tasks:
            self._submitted_again(client, tasks[event.task], event)
            return
        if self.live_tasks >= self._config.max_tasks:
            raise UserError(f"The limit of {self._config.max_tasks:,} unfinished tasks is reached.")
        if event.order is not None and not math.isfinite(event.order):
            raise UserError(f"The order of a task is {event.order}. It must be finite.")
        if event.input_bytes:
            _check_amounts("An input's size", *event.input_bytes.values())
        shape = _shape(job.cluster, event)
        habit = job.habits.get(event.function) or self._forecast.habit(job, event.function)
        if habit.learned_memory:
            shape = with_learned_memory(job.cluster, shape, habit)
        parent = None if event.parent is None else tasks.get(event.parent)
        member = client.member if parent is None else parent.line.member
        if event.queue is not None:
            self.check_queue(client, event.queue)
            member = self.member(job, event.queue)

        task = Task(event.task, client, habit, ledger.join_line(member, shape), next(self._sequence))
        task.fingerprint, task.since_ns = event.fingerprint, ledger.now_ns
        task.priority = client.info.priority + (event.priority or 0)
        if event.order is not None:
            task.order = event.order
        if parent is not None:
            task.parent, task.depth = parent, parent.depth + 1
            if event.priority is None:
                task.priority = parent.priority
        elif event.parent is not None:
            task.depth = 1
        if event.input_bytes:
            task.input_bytes = {
                node: size for node, size in event.input_bytes.items() if size >= _LARGE_BYTES
            }
        if event.deps:
            self._link(task, job, event.deps)
        tasks[event.task] = task
        client.live += 1
        self.live_tasks += 1
        ledger.counters.submitted += 1
        self._forecast.admit(task, job)
        if job.blocked_early and event.task in job.blocked_early:
            del job.blocked_early[event.task]
            ledger.set_blocked(task, True)
        if event.answer_now:
            job.cluster.asking.append(task)
        if not task.missing:
            ledger.make_ready(task)
        elif task.missing == 1:
            self._ahead.offer_follower(task, task.deps[0])

    def _submitted_again(self, client: Client, task: Task, event: events.TaskSubmitted) -> None:
        """From a new connection, the old one's decision may be lost: it is made again unless it started."""
        if task.client is not client:
            task.client.live -= 1
            client.live += 1
            task.client = client
            if task.state > READY:
                self._ledger.withdraw(task)
                if not task.missing:
                    self._ledger.make_ready(task)
        if event.answer_now:
            client.job.cluster.asking.append(task)

    def _link(self, task: Task, job: Job, dep_ids: tuple[str, ...]) -> None:
        deps = []
        for dep_id in dict.fromkeys(dep_ids) if len(dep_ids) > 1 else dep_ids:
            if (dep := job.tasks.get(dep_id)) is not None:
                deps.append(dep)
                if dep.dependents is None:
                    dep.dependents = [task]
                else:
                    dep.dependents.append(task)
            elif (result := job.results.get(dep_id)) is not None:
                node_id, size, consumers = result
                job.results[dep_id] = (node_id, size, consumers + 1)
                _add_input(task, node_id, size, consumers + 1)
        task.deps, task.missing = tuple(deps), len(deps)

    def _started(self, client: Client, event: events.TaskStarted) -> None:
        if (task := client.job.tasks.get(event.task)) is None:
            return
        node = None if event.node is None else client.job.cluster.nodes.by_id.get(event.node)
        if task.state == RUNNING and (node is task.node or event.node is None):
            return
        if task.state == EARLY and event.node is None:
            return
        if node is not None and node is client.loan and task.state <= READY:
            client.lent_task = task
        self._charge(task, node)

    def _charge(self, task: Task, node: Node | None) -> None:
        """For a task that the engine has, once it can run."""
        if node is None and not task.missing and _fits_no_node(task):
            self._ledger.pass_on(task)
        else:
            self._ledger.start(task, node, short=self._ahead.depth(task) > 0)

    def _blocked(self, client: Client, event: events.TaskBlocked) -> None:
        if (task := client.job.tasks.get(event.task)) is not None:
            self._ledger.set_blocked(task, True)
            # Its children need a slot, which must not be promised to a backlog of its like.
            task.habit.seen_streak = task.habit.measured_streak = 0
        else:
            _remember(client.job.blocked_early, event.task, None, _MAX_BLOCKED_EARLY)

    def _resumed(self, client: Client, event: events.TaskResumed) -> None:
        client.job.blocked_early.pop(event.task, None)
        if (task := client.job.tasks.get(event.task)) is not None:
            self._ledger.set_blocked(task, False)

    def _finished(self, client: Client, event: events.TaskFinished) -> None:
        job, size = client.job, event.output_bytes
        if size is not None and not 0 <= size <= MAX_AMOUNT:
            _check_amounts("A result's size", size)
        task = job.tasks.get(event.task)
        node_id = event.node
        if task is not None and node_id is None and task.node is not None:
            node_id = task.node.id
        if size is not None and size >= _LARGE_BYTES:
            consumers = len(task.dependents or ()) if task is not None else 0
            _remember(job.results, event.task, (node_id, size, consumers), _MAX_RESULTS)
        if task is None:
            return
        if event.outcome == "ok":
            if task.state == RUNNING:
                self._forecast.finished(task, job)
            size = task.habit.output_bytes if size is None else size
            if size >= _LARGE_BYTES and task.dependents:
                for dependent in task.dependents:
                    _add_input(dependent, node_id, size, len(task.dependents))
        self.remove(task)

    def _cancelled(self, client: Client, event: events.TaskCancelled) -> None:
        if (task := client.job.tasks.get(event.task)) is not None:
            self.remove(task)

    def remove_tasks_of(self, client: Client) -> None:
        job = client.job
        # Dependents first, so that none becomes ready on its way out.
        for task in [task for task in reversed(job.tasks.values()) if task.client is client]:
            if task.blocked:  # its worker will not say so again if only the owner reconnects
                _remember(job.blocked_early, task.id, None, _MAX_BLOCKED_EARLY)
            self.remove(task)

    def remove(self, task: Task) -> None:
        ledger, job = self._ledger, task.client.job
        cluster, dependents = job.cluster, task.dependents or ()
        if task.state == RUNNING and task.line.shape.need:
            cluster.finished_ns = ledger.now_ns
            cluster.finishes += 1
            if cluster.lapsed:
                end_lapses(cluster, task)
            if len(cluster.queues) > 1 and task.kind == "generator":
                expect_refill(task, ledger.now_ns)
        # First, so that a follower inherits the slot.
        for dependent in dependents:
            dependent.missing -= 1
            if dependent.stream is not None:
                dependent.stream.unready -= 1
        ledger.withdraw(task)
        if task.blocked:
            ledger.set_blocked(task, False)
        ledger.leave_line(task.line)
        del job.tasks[task.id]
        task.client.live -= 1
        self.live_tasks -= 1
        job.finished += 1
        ledger.counters.finished += 1
        task.state, task.deps, task.rank_ns = DONE, (), 0
        task.dependents = task.parent = None
        for dependent in dependents:
            if not dependent.missing:
                dependent.deps = ()
                if dependent.state == WAITING:
                    ledger.make_ready(dependent)
                elif dependent.state == EARLY:
                    self._charge(dependent, cluster.nodes.by_id.get(dependent.bound_for or ""))

    def _dropped(self, client: Client, event: events.ResultDropped) -> None:
        client.job.results.pop(event.task, None)

    def _measured(self, client: Client, event: events.TaskMeasured) -> None:
        _check_amounts("A measurement", event.run_ns, event.output_bytes or 0, event.peak_memory_bytes or 0)
        job = client.job
        self._forecast.measured(job, event)
        task = job.tasks.get(event.task)
        if task is None or task.state != RUNNING or task.node is not None or event.node is None:
            return
        if (node := job.cluster.nodes.by_id.get(event.node)) is not None:
            since_ns = task.since_ns
            self._ledger.start(task, node)
            task.since_ns = since_ns


def _fits_no_node(task: Task) -> bool:
    nodes = task.client.job.cluster.nodes
    return bool(nodes.by_id) and not nodes.is_feasible(task.line.shape)


def _shape(cluster: Cluster, event: events.TaskSubmitted) -> Shape:
    labels = tuple(sorted(event.labels.items())) if event.labels else ()
    written = (event.kind, event.nodes, labels, event.engine_places, *event.resources.items())
    shape = cluster.shapes_as_written.get(written)
    if shape is None:
        need = tuple(sorted(to_units(event.resources).items()))
        shape = cluster.shape_of(Request(need, event.kind, event.nodes, labels, event.engine_places))
        if len(cluster.shapes_as_written) >= _MAX_WRITTEN_SHAPES:
            cluster.shapes_as_written.clear()
        cluster.shapes_as_written[written] = shape
    return shape


def _add_input(task: Task, node_id: str | None, size: int, consumers: int) -> None:
    task.retained_bytes += size // consumers
    if node_id is not None:
        inputs = task.input_bytes if type(task.input_bytes) is dict else {}
        inputs[node_id] = inputs.get(node_id, 0) + size
        task.input_bytes = inputs


def _remember(recent: OrderedDict[str, Any], key: str, value: object, limit: int) -> None:
    recent[key] = value
    if len(recent) > limit:
        recent.popitem(last=False)


def _check_amounts(what: str, *amounts: int) -> None:
    for amount in amounts:
        if not 0 <= amount <= MAX_AMOUNT:
            raise UserError(f"{what} is {amount}. It must be between 0 and {MAX_AMOUNT:g}.")
