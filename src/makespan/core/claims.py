"""Who goes first when lines compete: priorities with ageing, caps, and reservations with backfill."""

import itertools
import math
from collections import deque

from makespan.core.amounts import UNIT, Units, add
from makespan.core.forecast import Forecast
from makespan.core.ledger import Ledger
from makespan.core.nodes import Node, Shape, devices_fit
from makespan.core.state import MS, RUNNING, SECOND, Cluster, Line, Queue, Task
from makespan.model.config import SchedulerConfig

# Ageing also needs others to have gone first this often. Else, among tasks that run for longer than
# the ageing time, every pick would be an aged one.
_PASSES_TO_AGE = 8
_PASSES_TO_AGE_AMONG_EQUALS = 32
_MAX_RESERVATIONS = 8
_NODES_TO_COMPARE = 32
_SHAPES_TO_COMPARE = 16
_RESERVATION_PATIENCES = 10
# Ray Data looks for finished generators, and submits their successors, every 100 ms.
_REFILL_NS = 150 * MS
_MAX_REFILLS = 256


class Claims:
    def __init__(self, config: SchedulerConfig, ledger: Ledger, forecast: Forecast) -> None:
        self._ageing_ns = max(1, round(config.ageing_s * SECOND))
        self.patience_ns = round(config.patience_s * SECOND)
        self._ledger = ledger
        self._forecast = forecast

    def priority(self, line: Line) -> int:
        """That of its first task, raised by ageing."""
        priority = -line.head()[0]
        if line.member.queue.picks - line.served_pick < _PASSES_TO_AGE:
            return priority
        return priority + (self._ledger.now_ns - line.served_ns) // self._ageing_ns

    def is_starved(self, line: Line) -> bool:
        passes = line.member.queue.picks - line.served_pick
        return (
            passes >= _PASSES_TO_AGE_AMONG_EQUALS and self._ledger.now_ns - line.served_ns > self.patience_ns
        )

    def next_task(self, line: Line) -> Task:
        """The first in order, or now and then the one that has waited longest."""
        first = line.head()[4]
        if line.picks_since_aged < _PASSES_TO_AGE or self._ledger.now_ns - line.aged_ns < self._ageing_ns:
            return first
        oldest = line.oldest()
        if oldest is first:
            return first
        age_ns = self._ledger.now_ns - max(oldest.since_ns, line.aged_ns)
        if oldest.priority < first.priority:
            is_due = age_ns >= (first.priority - oldest.priority) * self._ageing_ns
        else:
            is_due = age_ns >= self.patience_ns and line.picks_since_aged >= _PASSES_TO_AGE_AMONG_EQUALS
        return oldest if is_due else first

    def compare_priority(self, first: Line, second: Line) -> int:
        """Ageing lifts a line to another's priority but not past it."""
        top = -min(first.head()[0], second.head()[0])
        return min(top, self.priority(first)) - min(top, self.priority(second))

    def binds(self, holder: Line, line: Line) -> bool:
        """Whether room that is kept for `holder` is closed to `line`."""
        ours, theirs = holder.member, line.member
        if ours.queue is not theirs.queue:
            return not holder.running or ours.queue.weighted_share <= theirs.queue.weighted_share
        if difference := self.compare_priority(holder, line):
            return difference > 0
        if ours is not theirs:
            return not holder.running or ours.share <= theirs.share
        return holder.owed or holder.head() < line.head()

    def is_capped(self, line: Line, task: Task) -> bool:
        """Every wait for a cap has a way out, since what fills the cap may be waiting for this very task."""
        queue, shape = line.member.queue, line.shape
        limits = [(name, amount, queue.cap[name]) for name, amount in shape.need if name in queue.cap]
        if not limits:
            return False
        claimant = queue.claimant
        if claimant is not None and claimant is not line and self.binds(claimant, line):
            kept = claimant.shape.amounts
            if any(
                queue.used.get(name, 0) + amount + kept.get(name, 0) > cap for name, amount, cap in limits
            ) and not self._has_waited_out(line, claimant):
                return True
        if all(queue.used.get(name, 0) + amount <= cap for name, amount, cap in limits):
            if shape.lasting:
                queue.overruns = 0
            return False
        never_fits = any(queue.lasting.get(name, 0) + amount > cap for name, amount, cap in limits)
        if not shape.lasting:
            is_stuck = not queue.capped["task"] or _may_be_awaited_unseen(task, queue)
            due_ns = queue.moved_ns + self.patience_ns if is_stuck else None
            is_alone = not (queue.capped["task"] or queue.capped["generator"])
        else:
            is_stuck = never_fits and (line.member.lasting > 0 or any(need > cap for _, need, cap in limits))
            due_ns = line.served_ns + (self.patience_ns << queue.overruns) if is_stuck else None
            is_alone = not any(queue.capped.values())
        if is_alone or (due_ns is not None and self._ledger.now_ns >= due_ns):
            queue.past_cap = task
            self._ledger.notify(
                task.client,
                f"Work in queue {queue.name!r} cannot go on within the queue's cap, "
                "so it is let past the cap one request at a time. Ask for less, or have the cap raised.",
            )
            return False
        if due_ns is not None:
            queue.cluster.wake_at(due_ns)
        if shape.lasting and never_fits:
            if claimant is line:
                queue.claimant = None
        elif claimant is None and _is_large(shape, queue.cluster):
            queue.claimant = line
        return True

    def reserve(self, line: Line) -> None:
        """Keeps the node that will have room soonest, unless only actors' leaving could make that room."""
        cluster, shape = line.member.job.cluster, line.shape
        if shape.request.kind == "group":
            # It may span nodes, so only the pooled room is kept.
            is_possible = all(_pooled_outlook(cluster, name) >= amount for name, amount in shape.need)
            if is_possible and _is_large(shape, cluster) and len(cluster.reserving) < _MAX_RESERVATIONS:
                cluster.reserving[line] = None
            elif not is_possible:
                self._ledger.end_claims(line)
            return
        if line.reservation is not None:
            if shape.could_fit(line.reservation) and self._outlook(line.reservation, shape) is not None:
                return
            self._ledger.end_claims(line)
        if shape.pinned or len(cluster.reserving) >= _MAX_RESERVATIONS or not _is_large(shape, cluster):
            return
        best: tuple[float, float, Node] | None = None
        for node in itertools.islice(cluster.nodes.next_possible(shape), _NODES_TO_COMPARE):
            is_open = node.reserved is None or self._displaces(line, node.reserved)
            if is_open and (outlook := self._outlook(node, shape)) is not None:
                crowding = len(node.tasks) + _NODES_TO_COMPARE * bool(node.devices)
                if best is None or (outlook[0], crowding) < best[:2]:
                    best = (outlook[0], crowding, node)
        if best is not None:
            node = best[2]
            if node.reserved is not None:
                self._ledger.end_claims(node.reserved)
            line.reservation, node.reserved = node, line
            cluster.reserving[line] = None
            self._ledger.counters.reservations += 1

    def _displaces(self, line: Line, holder: Line) -> bool:
        return self.binds(line, holder) and not self.binds(holder, line)

    def may_use(self, task: Task, node: Node) -> bool:
        """On a reserved node, only if that will not delay the request that it is kept for."""
        holder, line = node.reserved, task.line
        if holder is None or holder is line or not self.binds(holder, line):
            return True
        contested = [(name, amount) for name, amount in line.shape.need if name in holder.shape.amounts]
        if not contested or (outlook := self._outlook(node, holder.shape)) is None:
            return True
        start_ns, spare = outlook
        if all(spare[name] >= amount for name, amount in contested):
            return True
        now_ns = self._ledger.now_ns
        if start_ns == math.inf or start_ns <= now_ns:
            return self._has_waited_out(line, holder)
        line.member.job.cluster.wake_at(int(start_ns))
        longest_ns = self._forecast.call_ns(task) or task.habit.longest_ns
        is_known = longest_ns and task.client.job.trusts_estimates and not line.shape.lasting
        return bool(is_known) and now_ns + longest_ns * 5 // 4 <= start_ns

    def leaves_pooled_room(self, line: Line) -> bool:
        """Where the engine places either side, no reserved node can keep them apart."""
        cluster = line.member.job.cluster
        for holder in cluster.reserving:
            if holder is line:
                break  # of two that keep room, the earlier wins
            if (line.shape.engine_places or holder.shape.engine_places) and self.binds(holder, line):
                kept = holder.shape.amounts
                if any(
                    name in kept and cluster.pooled_room(name) < amount + kept[name]
                    for name, amount in line.shape.need
                ) and not self._has_waited_out(line, holder):
                    return False
        return True

    def leaves_room_for_refills(self, line: Line) -> bool:
        """Else a pipeline would lose its queue's share in the moments between its generators."""
        queue = line.member.queue
        cluster, kept = queue.cluster, Units()
        for other, refills in list(cluster.refills.items()):
            while refills and refills[0][0] <= self._ledger.now_ns:
                refills.popleft()
            if not refills:
                del cluster.refills[other]
            elif other.weighted_share < queue.weighted_share:
                cluster.wake_at(refills[0][0])
                for _, need in refills:
                    add(kept, need, 1)
        return all(
            cluster.pooled_room(name) >= amount + kept[name]
            for name, amount in line.shape.need
            if name in kept
        )

    def _has_waited_out(self, line: Line, holder: Line) -> bool:
        """What `holder` waits for may itself be waiting, unknown to us, for the work that we hold back."""
        cluster, now_ns = line.member.job.cluster, self._ledger.now_ns
        standstill_ns = max(line.served_ns, cluster.finished_ns) + self.patience_ns
        if now_ns >= standstill_ns:
            cluster.lapsed.setdefault(holder, now_ns)
        due_ns = min(standstill_ns, line.served_ns + _RESERVATION_PATIENCES * self.patience_ns)
        if now_ns >= due_ns or holder in cluster.lapsed:
            return True
        cluster.wake_at(due_ns)
        return False

    def _outlook(self, node: Node, shape: Shape) -> tuple[float, dict[str, int]] | None:
        """When the shape will fit, and what will be spare then. None if finishing tasks is not enough."""
        spare = {name: node.room.get(name, 0) - amount for name, amount in shape.need}
        devices = list(node.devices)
        leaving = [
            (_expected_end_ns(task), task.sequence, task)
            for task in node.tasks
            if not (task.blocked or task.line.shape.lasting)
        ]
        leaving.sort(reverse=True)
        slots_left = {task.stream: task.stream.slots for _, _, task in leaving if task.stream is not None}
        start_ns: float = self._ledger.now_ns
        while min(spare.values(), default=0) < 0 or (shape.gpus and not devices_fit(devices, shape.gpus)):
            if not leaving:
                return None
            start_ns, _, task = leaving.pop()
            if task.stream is not None:
                slots_left[task.stream] -= 1
                if slots_left[task.stream] < 0:
                    continue
            for name, amount in task.line.shape.need:
                if name in spare:
                    spare[name] += amount
            for index in task.devices:
                devices[index] += min(task.line.shape.gpus, UNIT)
        return start_ns, spare


def expect_refill(finished: Task, now_ns: int) -> None:
    queue = finished.line.member.queue
    refills = queue.cluster.refills.setdefault(queue, deque(maxlen=_MAX_REFILLS))
    refills.append((now_ns + _REFILL_NS, finished.line.shape.need))


def end_lapses(cluster: Cluster, finished: Task) -> None:
    """Room is kept again once a task of the standstill has finished."""
    cluster.lapsed = {line: at_ns for line, at_ns in cluster.lapsed.items() if at_ns <= finished.since_ns}


def _may_be_awaited_unseen(task: Task, queue: Queue) -> bool:
    """A parent that polls or awaits its children is not reported blocked. One child at a time may pass."""
    parent, earlier = task.parent, queue.past_cap
    if parent is None or parent.state != RUNNING or parent.blocked or parent.line.shape.lasting:
        return False
    return earlier is None or earlier.state != RUNNING or earlier is parent


def _pooled_outlook(cluster: Cluster, name: str) -> int:
    """What would be free if every running task finished."""
    leaving = sum(queue.used.get(name, 0) - queue.lasting.get(name, 0) for queue in cluster.queues.values())
    return cluster.pooled_room(name) + leaving


def _expected_end_ns(task: Task) -> float:
    run_ns = task.estimate_ns or task.habit.typical_ns
    return task.since_ns + run_ns if run_ns else math.inf


def _is_large(shape: Shape, cluster: Cluster) -> bool:
    """Whether other work could keep taking the room that this needs before there is enough of it."""
    for other in itertools.islice(cluster.shapes_in_use, _SHAPES_TO_COMPARE):
        competes = any(name in other.amounts for name in shape.amounts)
        is_smaller = any(other.amounts.get(name, 0) < amount for name, amount in shape.need)
        if competes and is_smaller:
            return True
    return False
