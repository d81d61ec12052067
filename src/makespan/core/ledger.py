"""The only code that moves a task between states, or books and frees resources."""

import heapq

from makespan.core.amounts import UNIT, add
from makespan.core.guard import GuardedPolicy
from makespan.core.nodes import Node, Shape
from makespan.core.state import EARLY, PASSED, READY, RUNNING, WAITING, Client, Line, Member, Stream, Task
from makespan.model.decisions import Decision, Notice
from makespan.model.status import Counters

_MAX_NOTICES = 32


class Ledger:
    def __init__(self, policy: GuardedPolicy, counters: Counters) -> None:
        self.policy = policy
        self.counters = counters
        self.now_ns = 0
        self.released = 0
        self.outbox: dict[int, list[Decision]] = {}

    def send(self, client: Client, decision: Decision) -> None:
        try:
            self.outbox[client.id].append(decision)
        except KeyError:
            self.outbox[client.id] = [decision]

    def notify(self, client: Client, text: str) -> None:
        """Once for each job."""
        notices = client.job.notices
        if text not in notices and len(notices) < _MAX_NOTICES:
            notices[text] = None
            self.send(client, Notice(text))

    def notify_of_policy_faults(self, client: Client) -> None:
        self.policy.has_failed = False
        for text in self.policy.faults.values():
            self.notify(client, text)

    def join_line(self, member: Member, shape: Shape) -> Line:
        line = member.lines.get(shape)
        if line is None:
            line = member.lines[shape] = Line(member, shape)
            shape.lines += 1
            member.job.cluster.shapes_in_use[shape] = None
        line.live += 1
        return line

    def leave_line(self, line: Line) -> None:
        line.live -= 1
        if not line.live:
            del line.member.lines[line.shape]
            line.shape.lines -= 1
            if not line.shape.lines:
                del line.member.job.cluster.shapes_in_use[line.shape]

    def reshape(self, task: Task, shape: Shape) -> None:
        """Moves a task that is still held to another line."""
        was_ready, since_ns, old = task.state == READY, task.since_ns, task.line
        self.withdraw(task)
        task.line = self.join_line(old.member, shape)
        self.leave_line(old)
        if was_ready:
            self.make_ready(task)
            task.since_ns = since_ns

    def make_ready(self, task: Task) -> None:
        line = task.line
        task.state = READY
        task.since_ns = self.now_ns
        if not line.ready:
            line.member.job.cluster.waiting[line] = None
            line.served_ns = line.aged_ns = self.now_ns
            line.served_pick = line.member.queue.picks
            line.owed = True
            line.reason = ""
        line.ready += 1
        line.arrivals.append(task)
        self.sort_in(task)

    def sort_in(self, task: Task) -> None:
        """Also after a change to anything that the key of a ready task depends on."""
        line, before = task.line, task.entry
        entry = (-task.priority, self.policy.task_key(task), task.order, task.sequence, task)
        if self.policy.has_failed:
            self.notify_of_policy_faults(task.client)
        if entry != before:
            task.entry = entry
            heapq.heappush(line.heap, entry)
            if before is not None:
                line.compact()

    def withdraw(self, task: Task) -> None:
        """Takes a task out of its line's heap, or off its node."""
        state, line = task.state, task.line
        task.state = WAITING
        if state == READY:
            task.entry = None
            line.ready -= 1
            if not line.ready:
                line.heap.clear()
                line.arrivals.clear()
                del line.member.job.cluster.waiting[line]
                self.end_claims(line)
            elif not line.ready & 63:
                line.compact()
        elif state == RUNNING:
            self.released -= 1
            line.running -= 1
            node = task.node
            if node is not None:
                del node.tasks[task]
                for index in task.devices:
                    node.devices[index] += min(line.shape.gpus, UNIT)
            if task.stream is None:
                self._account(task, -1)
            else:
                self._leave_stream(task, task.stream)
            task.node, task.devices = None, ()
        elif state == PASSED:
            line.member.job.passed_on -= 1
            self.released -= 1
        elif state == EARLY:
            self.released -= 1

    def end_claims(self, line: Line) -> None:
        line.member.job.cluster.lapsed.pop(line, None)
        if line.reservation is not None:
            line.reservation.reserved = None
            line.reservation = None
        line.member.job.cluster.reserving.pop(line, None)
        if line.member.queue.claimant is line:
            line.member.queue.claimant = None

    def pass_on(self, task: Task) -> None:
        self.withdraw(task)
        task.state = PASSED
        task.client.job.passed_on += 1
        self.released += 1

    def start(self, task: Task, node: Node | None, *, short: bool = False, ahead: bool = False) -> None:
        """A short task joins its line's stream on the node, and unless it goes ahead brings it a slot."""
        self.withdraw(task)
        self.released += 1
        if task.missing and not ahead:
            task.state, task.bound_for = EARLY, None if node is None else node.id
            return
        line = task.line
        task.state, task.node, task.since_ns = RUNNING, node, self.now_ns
        line.running += 1
        if line.shape.need:
            line.member.job.cluster.started_ns = self.now_ns
        if node is not None:
            node.tasks[task] = None
            node.given += 1
            if line.shape.gpus:
                task.devices = node.take_devices(line.shape.gpus)
            if short and not task.blocked:
                stream = line.streams.get(node)
                if stream is None:
                    stream = line.streams[node] = Stream(line, node, self.now_ns)
                    line.member.job.cluster.streams[stream] = None
                stream.tasks[task] = None
                task.stream = stream
                if ahead:
                    stream.unready += task.missing
                    return
                stream.slots += 1
                line.slots += 1
                line.hungry[stream] = None
        self._account(task, 1)

    def set_blocked(self, task: Task, blocked: bool) -> None:
        if task.blocked == blocked:
            return
        if task.stream is not None and task.missing:
            self.start(task, task.node)  # a follower that runs already: its input's finish is late
        task.client.job.blocked += 1 if blocked else -1
        if task.state != RUNNING:
            task.blocked = blocked
            return
        if task.stream is None:
            self._account(task, -1)
        else:
            self._leave_stream(task, task.stream)
        task.blocked = blocked
        self._account(task, 1)

    def _leave_stream(self, task: Task, stream: Stream) -> None:
        line = stream.line
        cluster = line.member.job.cluster
        if stream.unready:
            self._strand_followers(task, stream)
            stream.unready -= task.missing
        del stream.tasks[task]
        task.stream = None
        if len(stream.tasks) - stream.unready < stream.slots:
            stream.slots -= 1
            line.slots -= 1
            self._account(task, -1)
        if stream.tasks:
            stream.progress_ns, stream.stalled = self.now_ns, False
            cluster.streams[stream] = line.hungry[stream] = None
            cluster.streams.move_to_end(stream)
            if stream.followers:
                cluster.followed[stream] = None
        else:
            del line.streams[stream.node]
            for streams in (cluster.streams, cluster.followed, line.hungry):
                streams.pop(stream, None)

    def _strand_followers(self, task: Task, stream: Stream) -> None:
        """Those that still wait for a task which leaves the stream will not run soon."""
        chain = []
        while task.dependents and (task := task.dependents[0]).stream is stream and task.missing:
            chain.append(task)
        for follower in reversed(chain):
            self.start(follower, stream.node)

    def _account(self, task: Task, times: int) -> None:
        """A blocked task keeps all but its CPUs on the node, and counts against no share or cap."""
        shape, member, node = task.line.shape, task.line.member, task.node
        cluster, queue = member.job.cluster, member.queue
        need = shape.kept if task.blocked else shape.need
        if node is not None:
            if shape.learned_memory and not task.blocked:
                node.learned_memory += times * shape.learned_memory
            cluster.nodes.book(node, need, times)
        elif not shape.lasting:
            add(cluster.floating, need, times)
            peak = cluster.floating_peaks[0]
            for name, amount in cluster.floating.items():
                peak[name] = max(amount, peak.get(name, 0))
        elif times > 0:
            cluster.settling_tasks[task] = None
            add(cluster.settling, shape.need, 1)
        else:
            self.settle(task)
        if task.blocked:
            return
        add(member.used, need, times)
        add(queue.used, need, times)
        if shape.lasting:
            member.lasting += times
            add(queue.lasting, need, times)
        if queue.cap and any(name in queue.cap for name, _ in need):
            queue.capped[shape.request.kind] += times
            queue.moved_ns = self.now_ns

    def settle(self, task: Task) -> None:
        cluster = task.client.job.cluster
        if task in cluster.settling_tasks:
            del cluster.settling_tasks[task]
            add(cluster.settling, task.line.shape.need, -1)
