"""Gives tasks their estimates and ranks, and stops trusting estimates that turn out wrong."""

import heapq
from collections import deque

from makespan.core.amounts import UNIT
from makespan.core.ledger import Ledger
from makespan.core.nodes import Shape
from makespan.core.state import EARLY, MS, READY, SECOND, WAITING, Cluster, Habit, Job, Task
from makespan.model.events import TaskMeasured
from makespan.predict import Estimator

# Order hardly matters below this, so shorter tasks cost no ranking.
SHORT_NS = 25 * MS
_LONG_NS = 200 * MS
_NOISE_NS = 50 * MS
_MAX_HABITS = 10_000
# A chain that arrives link by link changes every rank each time. So ranking earns its steps, by
# submissions and by time, and falls behind rather than grow quadratic.
_STEPS_PER_EDGE = 8
_NS_PER_STEP = 50_000
_MAX_SAVED_STEPS = 10_000_000
_STEPS_PER_ROUND = 10_000
# New estimates reach a short queue at once, and a long one at a pace that leaves time for decisions.
_TASKS_PER_SWEEP = 10_000
_NS_PER_SWEPT_TASK = 100_000
_MIN_LEARNED_MEMORY_BYTES = 32 << 20


class Forecast:
    def __init__(self, estimator: Estimator, ledger: Ledger) -> None:
        self._estimator = estimator
        self._ledger = ledger
        # Heaps of tasks whose inputs must learn of their rank or priority, latest submission first.
        self._this_pass: list[tuple[int, Task]] = []
        self._next_pass: list[tuple[int, Task]] = []
        self._pending: dict[Task, None] = {}
        # Jobs whose tasks need new estimates, and the tasks of the one that is being done.
        self._outdated: dict[Job, None] = {}
        self._sweep: deque[Task] = deque()
        self._steps = _STEPS_PER_ROUND
        self._sweep_tasks = _TASKS_PER_SWEEP
        self._earned_ns: int | None = None

    def habit(self, job: Job, function: str) -> Habit:
        habit = job.habits.get(function)
        if habit is None:
            if len(job.habits) >= _MAX_HABITS:
                job.habits.clear()
            habit = job.habits[function] = Habit(function)
            if (known := self._estimator.functions.get(function)) is not None:
                habit.typical_ns, habit.longest_ns = known.mean_ns, known.longest_ns
                habit.output_bytes = known.output_bytes
                habit.has_long_calls = known.longest_ns > _LONG_NS and known.mean_ns > SHORT_NS
                habit.learned_memory = _memory_that_matters(job.cluster, known.peak_memory_bytes)
        return habit

    def call_ns(self, task: Task) -> int | None:
        return self._estimator.call_ns(task.habit.function, task.fingerprint)

    def admit(self, task: Task, job: Job) -> None:
        self._steps += _STEPS_PER_EDGE * (1 + len(task.deps))
        call_ns = self.call_ns(task)
        task.estimate_ns = task.rank_ns = _estimate_ns(task, job, call_ns)
        if task.deps:
            self._tell_inputs(task)
        if task.estimate_ns > job.longest_estimate_ns:
            job.longest_estimate_ns = task.estimate_ns
        if self._ledger.policy.gathers_bursts:
            now_ns = self._ledger.now_ns
            if len(job.tasks) == 1:
                job.burst_start_ns = now_ns
            if call_ns is not None and job.trusts_estimates and now_ns < job.burst_start_ns + 100 * MS:
                longest_ns = task.habit.longest_ns
                quiet_ns = now_ns + min(10 * MS, longest_ns // 100)
                latest_ns = job.burst_start_ns + min(100 * MS, longest_ns // 25)
                if longest_ns > _LONG_NS:
                    job.gather_until_ns = max(job.gather_until_ns, min(quiet_ns, latest_ns))

    def finished(self, task: Task, job: Job) -> None:
        """Learns from the time since its release, which bounds its run time and is known at once."""
        now_ns, habit = self._ledger.now_ns, task.habit
        elapsed_ns = now_ns - task.since_ns
        if 2 * elapsed_ns + _NOISE_NS < task.estimate_ns:
            self._judge(job, task.estimate_ns, elapsed_ns)
        if task.stream is not None:
            elapsed_ns = min(elapsed_ns, (now_ns - task.stream.progress_ns) * task.stream.slots)
        if elapsed_ns <= SHORT_NS:
            habit.seen_streak += 1
        elif elapsed_ns > _LONG_NS:
            habit.seen_streak = 0

    def measured(self, job: Job, event: TaskMeasured) -> None:
        habit = job.habits.get(event.function) or self.habit(job, event.function)
        run_ns, estimator = event.run_ns, self._estimator
        expected_ns = estimator.call_ns(event.function, event.fingerprint) or habit.typical_ns
        if expected_ns and (expected_ns > SHORT_NS or run_ns > SHORT_NS):
            self._judge(job, expected_ns, run_ns)
        peak_bytes = event.peak_memory_bytes
        estimator.observe(event.function, event.fingerprint, run_ns, event.output_bytes, peak_bytes)
        if run_ns <= SHORT_NS:
            habit.measured_streak += 1
        elif run_ns <= _LONG_NS:
            habit.measured_streak //= 2
            habit.seen_streak //= 2
        else:
            habit.measured_streak = habit.seen_streak = 0
            habit.has_long_calls = True
        habit.measured += 1
        habit.mean_ns += (run_ns - habit.mean_ns) // (habit.measured if habit.measured < 64 else 64)
        if run_ns > habit.longest_ns:
            habit.longest_ns = run_ns
        # A new estimate for a job's only function would sort a long queue into the order that it has.
        has_moved = not habit.typical_ns <= 2 * habit.mean_ns <= 4 * habit.typical_ns
        if has_moved and (len(job.habits) > 1 or len(job.tasks) <= _TASKS_PER_SWEEP):
            if max(habit.typical_ns, habit.mean_ns) > SHORT_NS:
                self._outdated[job] = None
            habit.typical_ns = habit.mean_ns
        if event.output_bytes is not None:
            habit.output_bytes = event.output_bytes
        if peak_bytes and peak_bytes * UNIT > habit.learned_memory:
            learned = _memory_that_matters(job.cluster, peak_bytes)
            if learned > habit.learned_memory:
                habit.learned_memory = learned
                self._outdated[job] = None

    def _judge(self, job: Job, expected_ns: int, run_ns: int) -> None:
        """Weighs by time, so that a few large errors outweigh many small hits."""
        low_ns, high_ns = (expected_ns, run_ns) if expected_ns < run_ns else (run_ns, expected_ns)
        if high_ns > 2 * low_ns + _NOISE_NS:
            job.wrong_ns += high_ns - low_ns
        else:
            job.right_ns += low_ns
        if job.trusts_estimates:
            trusts = job.wrong_ns <= job.right_ns // 2 + job.longest_estimate_ns // 4
        else:
            trusts = job.right_ns > 4 * job.wrong_ns
        if trusts != job.trusts_estimates:
            job.trusts_estimates = trusts
            self._outdated[job] = None

    def forget(self, job: Job) -> None:
        self._outdated.pop(job, None)

    def update(self) -> int | None:
        """Does one round's worth of the outstanding work, and says when to go on."""
        now_ns = self._ledger.now_ns
        if not (self._pending or self._sweep or self._outdated):
            return None
        if self._earned_ns is not None:
            self._steps += (now_ns - self._earned_ns) // _NS_PER_STEP
            earned_tasks = (now_ns - self._earned_ns) // _NS_PER_SWEPT_TASK
            self._sweep_tasks = min(self._sweep_tasks + earned_tasks, _TASKS_PER_SWEEP)
        self._earned_ns = now_ns
        self._steps = min(self._steps, _MAX_SAVED_STEPS)
        floor = max(0, self._steps - _STEPS_PER_ROUND)
        while self._steps > floor:
            if self._pending:
                self._raise_inputs()
            elif self._sweep:
                if not self._sweep_tasks:
                    return now_ns + SECOND // 20
                self._sweep_tasks -= 1
                self._estimate_again(self._sweep.popleft())
            elif self._outdated:
                job = next(iter(self._outdated))
                del self._outdated[job]
                self._sweep.extend(reversed(job.tasks.values()))
            else:
                return None
        return now_ns if self._steps > 0 else now_ns + SECOND // 20

    def _tell_inputs(self, task: Task) -> None:
        if task not in self._pending:
            self._pending[task] = None
            heapq.heappush(self._next_pass, (-task.sequence, task))

    def _raise_inputs(self) -> None:
        if not self._this_pass:
            self._this_pass, self._next_pass = self._next_pass, []
        task = heapq.heappop(self._this_pass)[1]
        del self._pending[task]
        self._steps -= 1 + len(task.deps)
        for dep in task.deps:
            rank_ns = dep.estimate_ns + task.rank_ns
            is_raised = rank_ns > dep.rank_ns or task.priority > dep.priority
            if is_raised and dep.state in (WAITING, READY, EARLY):
                dep.rank_ns, dep.priority = max(rank_ns, dep.rank_ns), max(task.priority, dep.priority)
                if dep.state == READY:
                    self._ledger.sort_in(dep)
                elif dep not in self._pending:
                    self._pending[dep] = None
                    heapq.heappush(self._this_pass, (-dep.sequence, dep))

    def _estimate_again(self, task: Task) -> None:
        """Dependents come first in a sweep, so one visit sets each rank."""
        self._steps -= 1
        if task.state > READY:
            return
        job, shape = task.client.job, task.line.shape
        before = (task.estimate_ns, task.rank_ns)
        task.estimate_ns = task.rank_ns = _estimate_ns(task, job, self.call_ns(task))
        if task.dependents:
            self._steps -= len(task.dependents)
            task.rank_ns += max(other.rank_ns for other in task.dependents)
        if task.habit.learned_memory:
            shape = with_learned_memory(job.cluster, shape, task.habit)
        if shape is not task.line.shape:
            self._ledger.reshape(task, shape)
        elif task.state == READY and before != (task.estimate_ns, task.rank_ns):
            self._ledger.sort_in(task)


def with_learned_memory(cluster: Cluster, shape: Shape, habit: Habit) -> Shape:
    extra = habit.learned_memory - shape.amounts.get("memory", 0)
    if extra <= shape.learned_memory or shape.lasting or shape.engine_places or not shape.need:
        return shape
    return cluster.shape_of(shape.request._replace(learned_memory=extra))


def _estimate_ns(task: Task, job: Job, call_ns: int | None) -> int:
    estimate_ns = task.habit.typical_ns if call_ns is None else call_ns
    return estimate_ns if estimate_ns > SHORT_NS and job.trusts_estimates else 0


def _memory_that_matters(cluster: Cluster, peak_bytes: int) -> int:
    """Nothing if every CPU could run two such tasks. Else rounded up, so that near peaks share a shape."""
    capacity = cluster.nodes.capacity
    if peak_bytes < _MIN_LEARNED_MEMORY_BYTES:
        return 0
    if 2 * peak_bytes * capacity.get("CPU", UNIT) < capacity.get("memory", 0):
        return 0
    step_bytes = 1 << peak_bytes.bit_length() - 5
    return -(-peak_bytes // step_bytes) * step_bytes * UNIT
