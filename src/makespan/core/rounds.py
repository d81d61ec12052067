"""One round of decisions for one cluster: free room first, then sending ahead, then loans."""

import functools
import heapq
import itertools
from typing import Any

from makespan.core import foreign
from makespan.core.ahead import Ahead, note_served
from makespan.core.backstop import Backstop
from makespan.core.claims import Claims
from makespan.core.forecast import with_learned_memory
from makespan.core.ledger import Ledger
from makespan.core.loans import review_loans
from makespan.core.nodes import Node
from makespan.core.state import MS, READY, SECOND, Cluster, Line, Queue, Task
from makespan.model.decisions import Deferred, Placed
from makespan.model.reasons import Place, Wait

# These bound a round, so that the service keeps answering. What is left over goes to the next.
_MAX_PICKS = 4096
_MAX_LINES = 256
# After a restart, a worker may submit before the driver has reported the nodes.
_WAIT_FOR_NODES_NS = 3 * SECOND
_BY_POLICY, _RESOURCES = Place.POLICY.value, Wait.RESOURCES.value


class Rounds:
    def __init__(self, ledger: Ledger, claims: Claims, ahead: Ahead) -> None:
        self._ledger = ledger
        self._claims = claims
        self._ahead = ahead
        self._backstop = Backstop(ledger, claims, self._release)
        self._picks_left = 0

    def run(self, cluster: Cluster) -> None:
        ledger = self._ledger
        cluster.wake_ns = None
        if cluster.foreign_reported_ns or cluster.settling_tasks:
            foreign.expire(cluster, ledger)
        self._ahead.notice_overstays(cluster)
        if cluster.waiting:
            self._serve_waiting(cluster)
        else:
            cluster.trial = None
        if cluster.followed and not cluster.waiting:
            self._ahead.send_followers(cluster)
        if cluster.borrowers:
            review_loans(cluster, ledger)
        for task in cluster.asking:
            if task.state <= READY:
                reason = (task.line.reason or _RESOURCES) if task.state == READY else Wait.INPUTS.value
                ledger.send(task.client, Deferred(task.id, reason))
        cluster.asking.clear()
        cluster.just_reported.clear()

    def _serve_waiting(self, cluster: Cluster) -> None:
        now_ns = self._ledger.now_ns
        lines = list(itertools.islice(cluster.waiting, _MAX_LINES))
        if len(cluster.waiting) > _MAX_LINES:
            for line in lines:
                cluster.waiting.move_to_end(line)
            cluster.unseen_lines -= _MAX_LINES
            if cluster.unseen_lines > 0:
                cluster.wake_at(now_ns + MS)
        self._picks_left = _MAX_PICKS
        if len(lines) == 1:
            self._drain(lines[0])
        else:
            self._share_out(lines)
        if self._picks_left <= 0:
            cluster.wake_at(now_ns)
            return
        for line in lines:
            if line.ready and line.hungry and line.reason != Wait.GATHERING:
                self._ahead.refill(line, lines)
        if cluster.just_reported or cluster.trial is not None:
            self._backstop.run(cluster, lines)

    def _drain(self, line: Line) -> None:
        while line.ready and self._picks_left > 0 and self._serve(line):
            self._picks_left -= 1

    def _share_out(self, lines: list[Line]) -> None:
        """Dominant-resource fairness between queues. Within one, priority and then fairness between jobs."""
        top: dict[Queue, int] = {}
        for line in lines:
            priority = -line.head()[0]
            top[line.member.queue] = max(priority, top.get(line.member.queue, priority))
        heaps: dict[Queue, list[tuple[Any, int, Line]]] = {queue: [] for queue in top}
        for index, line in enumerate(lines):
            heapq.heappush(heaps[line.member.queue], (self._claim(line, top[line.member.queue]), index, line))
        while heaps and self._picks_left > 0:
            queue = next(iter(heaps)) if len(heaps) == 1 else min(heaps, key=_queue_claim)
            heap = heaps[queue]
            claim, index, line = heapq.heappop(heap)
            if not heap and len(heaps) == 1:
                self._drain(line)
                return
            # Serving a job's other lines may have weakened this claim since it was made.
            if heap and (current := self._claim(line, top[queue])) > claim:
                heapq.heappush(heap, (current, index, line))
            elif self._serve(line):
                self._picks_left -= 1
                if line.ready:
                    heapq.heappush(heap, (self._claim(line, top[queue]), index, line))
            if not heap:
                del heaps[queue]

    def _claim(self, line: Line, top_priority: int) -> tuple[Any, ...]:
        head, priority = line.head(), min(top_priority, self._claims.priority(line))
        has_aged = priority > -head[0] or self._claims.is_starved(line)
        return (-priority, line.member.share, line.member.served_pick, not has_aged, head)

    def _serve(self, line: Line) -> bool:
        """Moves the line's next task on, or notes why it must wait."""
        shape, member, ledger = line.shape, line.member, self._ledger
        cluster = member.job.cluster
        task = self._claims.next_task(line)
        if ledger.now_ns < member.job.gather_until_ns and shape.need and not cluster.asking:
            cluster.wake_at(member.job.gather_until_ns)
            return self._miss(line, Wait.GATHERING.value)
        if (
            task.habit.learned_memory
            and (hungrier := with_learned_memory(cluster, shape, task.habit)) is not shape
        ):
            ledger.reshape(task, hungrier)  # a sweep of a long queue comes to its head last
            cluster.wake_at(ledger.now_ns)
            return True
        if not cluster.nodes.is_feasible(shape):
            return self._serve_misfit(line, task)
        if member.queue.cap:
            if self._claims.is_capped(line, task):
                if line in cluster.reserving:
                    ledger.end_claims(line)
                return self._miss(line, Wait.QUEUE_CAP.value)
            if member.queue.claimant is line:
                member.queue.claimant = None
        is_pooled = shape.engine_places or cluster.floating or cluster.settling
        if is_pooled and any(cluster.pooled_room(name) < amount for name, amount in shape.need):
            return self._miss_room(line, task)
        if cluster.reserving and not self._claims.leaves_pooled_room(line):
            return self._miss(line, Wait.RESERVATION.value)
        if cluster.refills and not self._claims.leaves_room_for_refills(line):
            return self._miss(line, Wait.FAIR_SHARE.value)
        if shape.engine_places:
            return self._release(task, None, Place.ENGINE.value)
        first = cluster.nodes.first_with_room(shape)
        if first is None:
            return self._miss_room(line, task)
        may_use = None
        if cluster.reserving:
            may_use = functools.partial(self._claims.may_use, task)
            first = next(filter(may_use, cluster.nodes.with_room(shape)), None)
            if first is None:
                return self._miss(line, Wait.RESERVATION.value)
        if shape.pinned or task.overruled:
            return self._release(task, first, Place.OVERRULED.value if task.overruled else _BY_POLICY)
        node = ledger.policy.place(task, cluster.nodes, shape, first, may_use)
        if ledger.policy.has_failed:
            ledger.notify_of_policy_faults(task.client)
        if node is None:
            return self._release(task, first, Place.OVERRULED.value)
        if node is not first and not (shape.fits(node) and (may_use is None or may_use(node))):
            ledger.reshape(task, cluster.shape_of(shape.request._replace(pinned_to=node.id)))
            task.wait_reason = Wait.POLICY.value
            cluster.wake_at(ledger.now_ns)
            return True
        return self._release(task, node, _BY_POLICY)

    def _serve_misfit(self, line: Line, task: Task) -> bool:
        cluster, ledger = line.member.job.cluster, self._ledger
        if line.shape.pinned:
            return self._unpin(task)
        due_ns = cluster.had_nodes_ns + _WAIT_FOR_NODES_NS
        if not cluster.nodes.by_id and line.shape.need and ledger.now_ns < due_ns:
            cluster.wake_at(due_ns)
            return self._miss(line, Wait.NO_NODES.value)
        note_served(line, task, ledger.now_ns)
        ledger.pass_on(task)
        ledger.counters.passed_on += 1
        ledger.send(task.client, Placed(task.id, None, Place.FITS_NO_NODE.value, task.wait_reason))
        return True

    def _unpin(self, task: Task) -> bool:
        cluster = task.client.job.cluster
        self._ledger.reshape(task, cluster.shape_of(task.line.shape.request._replace(pinned_to=None)))
        cluster.wake_at(self._ledger.now_ns)
        return True

    def _miss_room(self, line: Line, task: Task) -> bool:
        cluster, ledger, shape = line.member.job.cluster, self._ledger, line.shape
        if shape.request.pinned_to is not None:
            node = cluster.nodes.by_id[shape.request.pinned_to]
            due_ns = line.served_ns + self._claims.patience_ns
            if ledger.now_ns < due_ns:
                cluster.wake_at(due_ns)
            elif all(other.blocked or other.line.shape.lasting for other in node.tasks):
                ledger.policy.overrule("stuck", f"chose node {node.id!r}, where no room is coming free")
                ledger.notify_of_policy_faults(task.client)
                task.overruled = True
                return self._unpin(task)
            return self._miss(line, Wait.POLICY.value)
        if len(cluster.shapes_in_use) > 1 or cluster.reserving:
            self._claims.reserve(line)
        reason = _RESOURCES
        if shape.learned_memory and cluster.nodes.first_with_room(
            cluster.shape_of(shape.request._replace(learned_memory=0))
        ):
            reason = Wait.MEMORY.value
        elif (served := cluster.last_served) is not None and served[0] >= line.served_ns:
            _, member, priority, served_shape = served
            if served_shape is shape or any(name in served_shape.amounts for name in shape.amounts):
                if member.queue is line.member.queue and priority > task.priority:
                    reason = Wait.PRIORITY.value
                elif member is not line.member:
                    reason = Wait.FAIR_SHARE.value
        return self._miss(line, reason)

    def _miss(self, line: Line, reason: str) -> bool:
        line.reason, line.missed_ns = reason, self._ledger.now_ns
        return False

    def _release(self, task: Task, node: Node | None, reason: str) -> bool:
        ledger, line = self._ledger, task.line
        queue = line.member.queue
        if node is not None and reason is _BY_POLICY:
            if node.reserved is line:
                reason = Place.RESERVED.value
            elif node.reserved is not None and self._claims.binds(node.reserved, line):
                reason = Place.BACKFILL.value
            elif node.id in task.input_bytes:
                reason = Place.NEAR_INPUTS.value
        if queue.cluster.reserving:
            ledger.end_claims(line)
            for holder in queue.cluster.reserving:
                holder.owed = holder.owed or node is None or holder.reservation in (node, None)
        if queue.cluster.refills and (refills := queue.cluster.refills.get(queue)):
            refills.popleft()
        if queue.claimant is not None:
            queue.claimant.owed = True
        note_served(line, task, ledger.now_ns)
        ledger.start(task, node, short=self._ahead.depth(task) > 0)
        if line.shape.lasting and any(queue.used.get(name, 0) > cap for name, cap in queue.cap.items()):
            queue.overruns += 1
        queue.cluster.last_served = (ledger.now_ns, line.member, task.priority, line.shape)
        queue.served_at = ledger.counters.placed = ledger.counters.placed + 1
        ledger.send(task.client, Placed(task.id, None if node is None else node.id, reason, task.wait_reason))
        if task.dependents:
            self._ahead.offer_follower(task.dependents[0], task)
        return True


def _queue_claim(queue: Queue) -> tuple[float, float]:
    """Of two with equal shares, the one that was served longer ago."""
    return (queue.weighted_share, queue.served_at)
