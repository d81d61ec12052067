"""Runs a workload on a cluster, event by event, with the real core deciding where and when."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from makespan.core import Scheduler
from makespan.model.errors import UserError
from makespan.sim.clock import Clock
from makespan.sim.cluster import Cluster
from makespan.sim.costs import MIN_TRANSFER_BYTES, Costs
from makespan.sim.nodes import Host, Node, fits
from makespan.sim.service import Service
from makespan.sim.workload import Action, Script, Step, Workload

Progress = Callable[[float], None]

_MOMENTS_PER_PROGRESS = 2_000
# The core's own timers, when nothing else is due: for gathering a burst, and past its patience.
_BRIEF_WAIT_NS, _HOPELESS_WAIT_NS = 10**9, 300 * 10**9


class DoesNotFit(UserError):
    """The program could not finish on that cluster."""


@dataclass(slots=True, eq=False)
class _Owner:
    """The driver or a task, part of the way through its script."""

    script: Script
    task: int | None = None
    speedup: float = 1.0
    position: int = 0
    # Results that its get still lacks. A wait counts instead: any of its candidates will do.
    missing: int = 0
    spare: int = 0
    waits: bool = False
    blocked: bool = False


@dataclass(slots=True, eq=False)
class _Actor:
    free_threads: int
    ends_early: bool
    creation: int | None = None
    calls_left: int = 0
    ready: bool = True
    holds_room: bool = False
    mailbox: deque[int] = field(default_factory=deque)
    # Each caller's calls are delivered in the order that it made them.
    unsent: defaultdict[object, deque[int]] = field(default_factory=lambda: defaultdict(deque))


class Simulation:
    """Without a scheduler, every task starts on the first node as soon as it is ready."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        costs: Costs,
        speedups: Mapping[str, float],
        scheduler: Scheduler | None,
        *,
        is_ray: bool,
    ) -> None:
        self._workload, self._tasks, self._costs, self._speedups = workload, workload.tasks, costs, speedups
        self._clock = Clock()
        count = len(self._tasks)
        self.submit_ns, self.ready_ns, self.start_ns, self.finish_ns = ([0] * count for _ in range(4))
        self.run_ns, self.node = [0] * count, [0] * count
        self.machines = [*cluster.nodes, *cluster.others]
        hosts = {machine.host: Host(self._clock, machine.cores) for machine in self.machines}
        self._nodes = {
            machine.name: Node(number, machine, hosts[machine.host], costs, self._begin)
            for number, machine in enumerate(self.machines)
        }
        self._node_list = list(self._nodes.values())
        self._check_fit()
        self.service = Service(scheduler, self._tasks, self.machines, is_ray=is_ray) if scheduler else None
        self._done = bytearray(workload.result_count)
        self._tasks_left = count
        self._inputs_left = [len(task.deps) for task in self._tasks]
        self._consumers: defaultdict[int, list[int]] = defaultdict(list)
        self._released_unready: set[int] = set()
        self._getters: defaultdict[int, list[_Owner]] = defaultdict(list)
        self._waiters: defaultdict[int, list[_Owner]] = defaultdict(list)
        self._actors = {
            name: _Actor(each.concurrency, each.ends_early) for name, each in workload.actors.items()
        }
        for index, task in enumerate(self._tasks):
            for dep in task.deps:
                self._consumers[dep].append(index)
            if task.actor is not None and task.start_ns is not None:
                actor = self._actors[task.actor]
                if task.kind == "actor_call":
                    actor.calls_left += 1
                elif task.kind == "actor_creation":
                    actor.creation, actor.ready = index, False

    def run(self, progress: Progress | None = None) -> None:
        clock, service = self._clock, self.service
        for script in self._workload.drivers:
            self._plan_step(_Owner(script), 0)
        moments = busy_ns = 0
        while self._tasks_left:
            if progress and moments % _MOMENTS_PER_PROGRESS == 0:
                progress(1 - self._tasks_left / len(self._tasks))
            moments += 1
            due_ns, wake_ns = clock.next_ns(), service.next_wake_ns() if service else None
            if due_ns is not None:
                busy_ns = due_ns
                clock.advance_to(due_ns if wake_ns is None else max(min(due_ns, wake_ns), clock.now_ns))
            elif (wake_ns is None or wake_ns > busy_ns + _BRIEF_WAIT_NS) and self._end_spent_actors():
                pass
            elif wake_ns is not None and wake_ns < busy_ns + _HOPELESS_WAIT_NS:
                clock.advance_to(max(wake_ns, clock.now_ns))
            else:
                raise self._stuck()
            if service and (service.has_news or (wake_ns is not None and wake_ns <= clock.now_ns)):
                service.decide(clock.now_ns, self._on_decision)

    # Scripts

    def _plan_step(self, owner: _Owner, delay_ns: int) -> None:
        steps = owner.script.steps
        gap_ns = steps[owner.position].gap_ns if owner.position < len(steps) else owner.script.tail_ns
        gap_ns = round(gap_ns / owner.speedup)
        if owner.task is not None:
            self.run_ns[owner.task] += gap_ns
        self._clock.after(delay_ns + gap_ns, self._take_step, owner)

    def _take_step(self, owner: _Owner) -> None:
        steps = owner.script.steps
        if owner.position == len(steps):
            if owner.task is not None:
                self._finish(owner.task)
            return
        step = steps[owner.position]
        if step.action is Action.SUBMIT:
            for index in step.results:
                self.submit_ns[index] = self._clock.now_ns - round(
                    self._tasks[index].burst_lead_ns / owner.speedup
                )
                self._submit(index, alone=len(step.results) == 1 and _awaits_next(steps, owner.position))
        elif step.action is Action.YIELD:
            self._publish(step.results[0])
        elif step.action is Action.WAIT:
            for result in step.candidates:
                if self._done[result]:
                    owner.spare += 1
                else:
                    self._waiters[result].append(owner)
            owner.spare -= len(step.results)
            owner.waits = owner.spare < 0
        else:
            for result in step.results:
                if not self._done[result]:
                    owner.missing += 1
                    self._getters[result].append(owner)
        if owner.missing or owner.waits:
            self._set_blocked(owner, True)
        else:
            self._go_on(owner)

    def _go_on(self, owner: _Owner) -> None:
        if owner.blocked:
            self._set_blocked(owner, False)
        latency_ns = owner.script.steps[owner.position].latency_ns if self._costs.fetch_ns else 0
        owner.position += 1
        self._plan_step(owner, latency_ns)

    def _set_blocked(self, owner: _Owner, blocked: bool) -> None:
        """A task gives its CPUs back while it waits. An actor keeps them."""
        owner.blocked = blocked
        if (index := owner.task) is None or self._tasks[index].actor is not None:
            return
        node, cpus = self._node_list[self.node[index]], {"CPU": self._tasks[index].resources.get("CPU", 0)}
        if cpus["CPU"] and blocked:
            node.give_back(cpus, worker=False)
        elif cpus["CPU"]:
            node.take(cpus)
        if self.service:
            (self.service.blocked if blocked else self.service.resumed)(index)

    def _publish(self, result: int) -> None:
        self._done[result] = True
        for owner in self._waiters.pop(result, ()):
            owner.spare += 1
            if owner.waits and owner.spare >= 0:
                owner.waits = False
                self._go_on(owner)
        for owner in self._getters.pop(result, ()):
            owner.missing -= 1
            if not owner.missing:
                self._go_on(owner)

    # A task's life

    def _submit(self, index: int, *, alone: bool) -> None:
        task = self._tasks[index]
        if task.start_ns is None:  # it was cancelled, or the run ended first
            self._tasks_left -= 1
            self._publish(index)
        elif task.kind == "actor_call" and task.actor is not None:
            self._actors[task.actor].unsent[task.parent, task.submitter].append(index)
            if self.service:
                self.service.call_submitted(index)
            self._send_calls(index)
        elif self.service is None:
            self._release(index, self._node_list[0], 0)
        elif alone and not self._inputs_left[index] and (lent := self.service.borrow(index)):
            self._release(index, self._nodes[lent], 0)
        else:
            self.service.submit(index)

    def _on_decision(self, index: int, node: str | None) -> None:
        request = self._tasks[index].resources
        if node is None:  # the engine's choice
            able = [each for each in self._node_list if fits(request, each.machine)]
            node = next((each for each in able if each.has_room(request)), able[0]).machine.name
        self._release(index, self._nodes[node], self._costs.decide_ns)

    def _release(self, index: int, node: Node, delay_ns: int) -> None:
        self.node[index] = node.number
        if self._inputs_left[index]:
            self._released_unready.add(index)
        else:
            delay_ns += self._costs.dispatch_ns
            self._clock.after(self._fetch_inputs(index, delay_ns), self._arrive, index)

    def _fetch_inputs(self, index: int, delay_ns: int) -> int:
        """How long until its node has every input, if fetching begins after `delay_ns`."""
        now_ns, node = self._clock.now_ns, self._node_list[self.node[index]]
        arrived_ns = now_ns + delay_ns
        for dep in self._tasks[index].deps if self._costs.transfer_ns_per_byte else ():
            size_bytes = self._tasks[dep].output_bytes or 0
            if size_bytes >= MIN_TRANSFER_BYTES and self.node[dep] != node.number:
                transfer_ns = round(size_bytes * (self._costs.transfer_ns_per_byte or 0))
                arrived_ns = max(arrived_ns, node.copies_ns.setdefault(dep, arrived_ns + transfer_ns))
        return arrived_ns - now_ns

    def _arrive(self, index: int) -> None:
        task = self._tasks[index]
        self._node_list[self.node[index]].admit(index, task.resources, needs_new_worker=task.needs_new_worker)

    def _begin(self, index: int, delay_ns: int) -> None:
        task = self._tasks[index]
        delay_ns += round(task.retried_ns / self._speedups.get(task.function, 1))
        self._clock.after(
            delay_ns + (self._costs.fetch_ns[index] if self._costs.fetch_ns else 0), self._start, index
        )

    def _start(self, index: int) -> None:
        task = self._tasks[index]
        speedup = self._speedups.get(task.function, 1)
        self.start_ns[index] = self._clock.now_ns
        if task.script is not None:
            self._plan_step(_Owner(task.script, index, speedup), 0)
        else:
            self.run_ns[index] = round((task.finish_ns - (task.start_ns or 0)) / speedup)
            self._clock.after(self.run_ns[index], self._finish, index)

    def _finish(self, index: int) -> None:
        self.finish_ns[index] = self._clock.now_ns
        if (afterwards := self._tasks[index].afterwards) is not None:
            self._plan_step(_Owner(afterwards), 0)
        self._clock.after(self._costs.store_ns[index] if self._costs.store_ns else 0, self._stored, index)

    def _stored(self, index: int) -> None:
        task = self._tasks[index]
        self._tasks_left -= 1
        self._publish(index)
        self._clock.after(self._costs.notify_ns, self._notified, index)
        if task.actor is None:
            self._node_list[self.node[index]].give_back(task.resources, worker=not task.uses_up_worker)
            return
        actor = self._actors[task.actor]
        if task.kind == "actor_call":
            actor.calls_left -= 1
            actor.free_threads += 1
        else:
            actor.ready = actor.holds_room = True
        self._serve_calls(actor, self._costs.call_handover_ns)
        if actor.ends_early and not actor.calls_left:
            self._end_actor(actor)

    def _notified(self, index: int) -> None:
        task = self._tasks[index]
        if self.service and (task.kind != "actor_creation" or task.actor is None):
            self.service.finished(index, self.machines[self.node[index]].name, self.run_ns[index])
        for consumer in self._consumers.pop(index, ()):
            self._inputs_left[consumer] -= 1
            if not self._inputs_left[consumer]:
                self.ready_ns[consumer] = self._clock.now_ns
                if consumer in self._released_unready:
                    self._released_unready.remove(consumer)
                    self._release(consumer, self._node_list[self.node[consumer]], 0)
                elif self._tasks[consumer].kind == "actor_call":
                    self._send_calls(consumer)

    # Actors

    def _send_calls(self, call: int) -> None:
        task = self._tasks[call]
        unsent = self._actors[task.actor].unsent[task.parent, task.submitter] if task.actor else deque()
        while unsent and not self._inputs_left[unsent[0]]:
            self._clock.after(self._costs.call_dispatch_ns, self._deliver, unsent.popleft())

    def _deliver(self, call: int) -> None:
        actor = self._actors[self._tasks[call].actor or ""]
        actor.mailbox.append(call)
        self._serve_calls(actor, 0)

    def _serve_calls(self, actor: _Actor, delay_ns: int) -> None:
        while actor.ready and actor.free_threads and actor.mailbox:
            actor.free_threads -= 1
            call = actor.mailbox.popleft()
            self.node[call] = 0 if actor.creation is None else self.node[actor.creation]
            self._begin(call, self._fetch_inputs(call, delay_ns))

    def _end_actor(self, actor: _Actor) -> None:
        if actor.holds_room and (index := actor.creation) is not None:
            actor.holds_room = False
            node = self._node_list[self.node[index]]
            node.give_back(self._tasks[index].resources, worker=False)
            if self.service:
                self.service.finished(index, node.machine.name, 0)

    def _end_spent_actors(self) -> bool:
        """An actor's end is not always seen. If all else waits, one with no call left must have ended."""
        spent = [actor for actor in self._actors.values() if actor.holds_room and not actor.calls_left]
        for actor in spent:
            self._end_actor(actor)
        return bool(spent)

    # Clusters that are too small

    def _check_fit(self) -> None:
        ran = (task for task in self._tasks if task.start_ns is not None)
        for task in {id(task.resources): task for task in ran}.values():
            if not any(fits(task.resources, machine) for machine in self.machines):
                needs = ", ".join(f"{amount:g} {name}" for name, amount in task.resources.items())
                raise DoesNotFit(
                    f"{task.function!r} needs {needs}, and no node has that. Raise --cpus or --nodes."
                )

    def _stuck(self) -> DoesNotFit:
        stuck = next(task for index, task in enumerate(self._tasks) if not self._done[index])
        return DoesNotFit(
            f"the program would never finish on this cluster: {self._tasks_left:,} tasks, such as "
            f"{stuck.function!r}, wait for room that actors or waiting tasks hold. Raise --nodes or --cpus."
        )


def _awaits_next(steps: list[Step], position: int) -> bool:
    return position + 1 < len(steps) and steps[position + 1].action in (Action.GET, Action.WAIT)
