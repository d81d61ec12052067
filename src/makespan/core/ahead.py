"""Sends short tasks to a node before a slot is free there, so that no slot waits for the network."""

from makespan.core.claims import Claims
from makespan.core.forecast import SHORT_NS, Forecast
from makespan.core.ledger import Ledger
from makespan.core.state import MS, SECOND, WAITING, Cluster, Line, Stream, Task
from makespan.model.config import SchedulerConfig
from makespan.model.decisions import Placed
from makespan.model.reasons import Place, Wait

_MAX_DEPTH = 48
# Short calls in a row before the next is expected to be short: more if the function also has long ones.
_STREAK = 16
_STREAK_AFTER_LONG_CALLS = 256
_CALLS_PER_DEPTH = 8
_LARGE_RESULT_BYTES = 1 << 20
_OVERSTAY_NS = 250 * MS
_AHEAD, _FOLLOWS_INPUT = Place.AHEAD.value, Place.FOLLOWS_INPUT.value


class Ahead:
    def __init__(self, config: SchedulerConfig, ledger: Ledger, forecast: Forecast, claims: Claims) -> None:
        self._window_ns = round(config.window_s * SECOND) if ledger.policy.sends_ahead else 0
        self._ledger = ledger
        self._forecast = forecast
        self._claims = claims

    def depth(self, task: Task) -> int:
        """How many like it may stand on one slot, or 0 if it is not known to be short."""
        habit = task.habit
        streak = habit.seen_streak if habit.seen_streak > habit.measured_streak else habit.measured_streak
        if streak < _STREAK or not self._window_ns or not task.line.shape.streams or task.estimate_ns:
            return 0
        if task.dependents and habit.output_bytes >= _LARGE_RESULT_BYTES:
            return 0  # a backlog of producers would run before their consumers
        if habit.has_long_calls:
            call_ns = self._forecast.call_ns(task)
            if call_ns is not None and call_ns > SHORT_NS:
                return 0
            if call_ns is None or not task.client.job.trusts_estimates:
                streak -= _STREAK_AFTER_LONG_CALLS
        depth = min(_MAX_DEPTH, streak // _CALLS_PER_DEPTH, self._window_ns // (habit.mean_ns + 1))
        return depth if depth > 1 else 0

    def notice_overstays(self, cluster: Cluster) -> None:
        """A stream that has stopped holds a task that was not short, so its functions lose their credit."""
        while cluster.streams:
            stream = next(iter(cluster.streams))
            if self._ledger.now_ns - stream.progress_ns <= _OVERSTAY_NS + self._window_ns:
                return
            del cluster.streams[stream]
            stream.stalled = True
            for task in stream.tasks:
                task.habit.seen_streak = task.habit.measured_streak = 0

    def refill(self, line: Line, rivals: list[Line]) -> None:
        """Deals tasks in turn to the streams that have run low. `rivals` are all the lines that wait."""
        streams = [stream for stream in line.hungry if self._may_keep_slots(stream, rivals)]
        line.hungry.clear()
        depth = self.depth(self._claims.next_task(line))
        streams = [stream for stream in streams if 4 * len(stream.tasks) <= 3 * depth * stream.slots]
        streams.sort(key=lambda stream: len(stream.tasks) / stream.slots)
        while streams:
            still_low = []
            for stream in streams:
                task = self._claims.next_task(line)
                if not (depth := self.depth(task)):
                    return
                if not _takes_more(stream, depth):
                    continue
                still_low.append(stream)
                if task.input_bytes:
                    nearest = max(task.input_bytes, key=task.input_bytes.__getitem__)
                    near = line.streams.get(line.member.job.cluster.nodes.by_id.get(nearest, stream.node))
                    if near is not None and _takes_more(near, depth) and self._may_keep_slots(near, rivals):
                        stream = near
                note_served(line, task, self._ledger.now_ns)
                self._send(task, stream, _AHEAD)
                if not line.ready:
                    return
            streams = still_low

    def _may_keep_slots(self, stream: Stream, rivals: list[Line]) -> bool:
        """If not, it drains within a window and gives its slots up."""
        line, node = stream.line, stream.node
        if stream.stalled:
            return False
        for rival in rivals:
            if rival is line or not rival.ready:
                continue
            if rival.reason == Wait.QUEUE_CAP:
                competes = rival.member.queue is line.member.queue
            elif rival.reservation is node or (
                rival.shape.engine_places and rival in line.member.job.cluster.reserving
            ):
                if self._claims.binds(rival, line):
                    return False
                continue
            else:
                freed = line.shape.amounts
                competes = rival.shape.allows(node) and all(
                    node.room.get(name, 0) + freed.get(name, 0) * stream.slots >= amount
                    for name, amount in rival.shape.need
                )
            if competes and self._is_owed_a_slot(rival, line):
                return False
        return True

    def _is_owed_a_slot(self, rival: Line, line: Line) -> bool:
        """Whether the rival would win a slot that the line gave up."""
        ours, theirs = line.member, rival.member
        capacity = ours.job.cluster.nodes.capacity
        slot = max(amount / capacity.get(name, amount) for name, amount in line.shape.need) * 0.999
        if ours.queue is not theirs.queue:
            after = ours.queue.weighted_share - slot / ours.queue.config.weight
            return theirs.queue.weighted_share < after - slot / 100 or not theirs.queue.used
        if difference := self._claims.compare_priority(rival, line):
            return difference > 0
        if ours is not theirs:
            return theirs.share < ours.share - 1.01 * slot or not theirs.used
        return (
            rival.head() < line.head() or rival.head()[0] > line.head()[0] or self._claims.is_starved(rival)
        )

    def offer_follower(self, task: Task, dep: Task) -> None:
        """Only the links of a chain follow: the tasks of a fan are better off on several nodes."""
        stream = dep.stream
        if stream is None or task.missing != 1 or task.line is not dep.line:
            return
        if task.client.info.takes_unready_tasks and len(dep.dependents or ()) == 1:
            stream.followers.append(task)
            task.client.job.cluster.followed[stream] = None

    def send_followers(self, cluster: Cluster) -> None:
        """For when nothing else waits."""
        for stream in list(cluster.followed):
            followers = stream.followers
            while followers:
                task = followers[0]
                if self._follows(task, stream) and (depth := self.depth(task)):
                    if stream.stalled or len(stream.tasks) >= depth * stream.slots:
                        break
                    self._send(task, stream, _FOLLOWS_INPUT)
                followers.popleft()
        cluster.followed.clear()

    @staticmethod
    def _follows(task: Task, stream: Stream) -> bool:
        if task.state != WAITING or task.blocked or task.line is not stream.line:
            return False
        return any(dep.stream is stream and len(dep.dependents or ()) == 1 for dep in task.deps)

    def _send(self, task: Task, stream: Stream, reason: str) -> None:
        ledger = self._ledger
        ledger.start(task, stream.node, short=True, ahead=True)
        ledger.counters.placed += 1
        ledger.counters.sent_ahead += 1
        ledger.send(task.client, Placed(task.id, stream.node.id, reason, task.wait_reason, True))
        if task.dependents:
            self.offer_follower(task.dependents[0], task)


def _takes_more(stream: Stream, depth: int) -> bool:
    """Backlogs shrink with the line, so that all nodes run out together."""
    line, count = stream.line, len(stream.tasks)
    return count < depth * stream.slots and (count - stream.slots) * line.slots < line.ready * stream.slots


def note_served(line: Line, task: Task, now_ns: int) -> None:
    """The bookkeeping for ageing and turns, as a ready task is picked."""
    member = line.member
    member.served_pick = line.served_pick = member.queue.picks = member.queue.picks + 1
    line.served_ns = now_ns
    line.owed = False
    if line.heap[0][4] is task:
        line.picks_since_aged += 1
    else:
        line.picks_since_aged, line.aged_ns = 0, now_ns
    if task.wait_reason != "" or task.since_ns <= line.missed_ns:
        task.wait_reason = line.reason or task.wait_reason
        task.waited_ns = now_ns - task.since_ns
