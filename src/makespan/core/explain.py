"""Answers `makespan why`. Unlike a decision, an answer may look at every node."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

from makespan.core.amounts import UNIT
from makespan.core.nodes import Node, Shape
from makespan.core.state import DONE, EARLY, PASSED, READY, RUNNING, WAITING, Job, Task
from makespan.model.reasons import WAIT_REASONS, Wait
from makespan.model.status import Explanation

_MAX_NAMED = 5

# The reason, its sentence, and any further fields of the explanation.
_Cause = tuple[str, str, dict[str, Any]]


def find_tasks(jobs: list[Job], query: str, limit: int) -> list[Task]:
    if exact := [job.tasks[query] for job in jobs if query in job.tasks]:
        return exact[:limit]
    found: list[Task] = []
    for job in jobs:
        functions = {name for name in job.habits if name == query or name.endswith(f".{query}")}
        if functions:
            matches = (task for task in job.tasks.values() if task.habit.function in functions)
        else:
            matches = (task for task_id, task in job.tasks.items() if task_id.startswith(query))
        # Those that still wait are the ones asked about, and they come after those that run.
        found += itertools.islice(matches, limit + sum(_running(job)))
    return sorted(found, key=lambda task: task.state == RUNNING)[:limit]


def _running(job: Job) -> list[int]:
    return [line.running for member in job.members.values() for line in member.lines.values()]


def explain(task: Task, now_ns: int) -> Explanation:
    state: Literal["waiting", "ready", "running", "blocked"]
    if task.state in (WAITING, EARLY):
        state, cause = "waiting", _inputs(task)
    elif task.state == READY:
        state, cause = "ready", _why_not_placed(task)
    elif task.state == PASSED and not task.client.job.cluster.nodes.is_feasible(task.line.shape):
        state, cause = "ready", _misfit(task)
    else:
        state = "blocked" if task.blocked else "running"
        text = WAIT_REASONS.get(task.wait_reason, "It was released without waiting.")
        cause = (task.wait_reason, text, {})
    return Explanation(
        task=task.id,
        function=task.function,
        job=task.client.job.info.job,
        queue=task.line.member.queue.name,
        priority=task.priority,
        state=state,
        reason=str(cause[0]),
        text=cause[1],
        waited_ns=task.waited_ns if task.state == RUNNING else max(0, now_ns - task.since_ns),
        node=None if task.node is None else task.node.id,
        **cause[2],
    )


def _inputs(task: Task) -> _Cause:
    named = list(itertools.islice((dep for dep in task.deps if dep.state != DONE), _MAX_NAMED))
    text = ", ".join(f"{dep.id} ({dep.function})" for dep in named)
    if task.missing > len(named):
        text += f" and {task.missing - len(named):,} more"
    plural = "s" if task.missing > 1 else ""
    return Wait.INPUTS, f"It waits for input{plural} {text}.", {"tasks": [dep.id for dep in named]}


def _misfit(task: Task) -> _Cause:
    table, shape = task.client.job.cluster.nodes, task.line.shape
    nodes = [node for node in table.allowed(shape) if shape.allows(node)]
    handed_over = " The engine holds it until there is such a node." if task.state == PASSED else ""
    if not table.by_id:
        return Wait.NO_NODES, "The cluster has reported no nodes." + handed_over, {}
    if not nodes:
        return Wait.FITS_NO_NODE, "No node has the id or the labels that it asks for." + handed_over, {}
    for name, amount in shape.need:
        if shape.request.kind == "group":
            where, most = "the whole cluster", table.capacity.get(name, 0)
        else:
            where, most = "the largest node", max(node.capacity.get(name, 0) for node in nodes)
        if most < amount:
            text = f"It needs {_amount(name, amount)} and {where} has {_number(name, most)}."
            return Wait.FITS_NO_NODE, text + handed_over, _figures(name, amount, most)
    needs = " and ".join(_amount(name, amount) for name, amount in shape.need)
    return Wait.FITS_NO_NODE, f"It needs {needs}, and no one node has all of that.{handed_over}", {}


def _why_not_placed(task: Task) -> _Cause:
    line, cluster = task.line, task.client.job.cluster
    shape, queue, reason = line.shape, line.member.queue, line.reason or Wait.RESOURCES
    if not cluster.nodes.is_feasible(shape):
        return _misfit(task)
    if reason == Wait.QUEUE_CAP:
        name, amount = min(
            (pair for pair in shape.need if pair[0] in queue.cap),
            key=lambda pair: queue.cap[pair[0]] - queue.used.get(pair[0], 0) - pair[1],
        )
        cap, used = queue.cap[name], queue.used.get(name, 0)
        text = (
            f"Its queue {queue.name!r} is at its cap: it uses {_number(name, used)} of {_amount(name, cap)}, "
            f"and this needs {_number(name, amount)}."
        )
        return reason, text, _figures(name, amount, cap - used)
    if reason == Wait.RESERVATION and cluster.reserving:
        holders = [holder.head()[4] for holder in cluster.reserving if holder is not line][:_MAX_NAMED]
        text = f"The free room is kept for a larger request: {', '.join(one.function for one in holders)}."
        return reason, text, {"tasks": [holder.id for holder in holders]}
    nodes = list(filter(shape.could_fit, cluster.nodes.allowed(shape)))
    if reason == Wait.MEMORY:
        amount = shape.learned_memory + shape.amounts.get("memory", 0)
        most = max(node.room.get("memory", 0) - node.learned_memory for node in nodes)
        text = f"It has peaked at {_amount('memory', amount)}, and at most {_number('memory', most)} is left."
        return reason, text, _figures("memory", amount, most)
    if reason == Wait.GATHERING or not shape.need:
        return reason, WAIT_REASONS[reason], {}
    return _lack_of_room(task, nodes, reason)


def _lack_of_room(task: Task, nodes: list[Node], reason: str) -> _Cause:
    cluster, shape = task.client.job.cluster, task.line.shape

    def most_free(name: str) -> int:
        if shape.engine_places or not nodes:
            return cluster.pooled_room(name)
        most = max(_free(node, name, shape) for node in nodes)
        return min(most, cluster.pooled_room(name)) if cluster.floating or cluster.settling else most

    name, amount = min(shape.need, key=lambda pair: most_free(pair[0]) / pair[1])
    most = max(0, most_free(name))
    figures = _figures(name, amount, most)
    text = f"It needs {_amount(name, amount)}, and the most that is free is {_number(name, most)}."
    if most >= amount:
        needs = " and ".join(_amount(*pair) for pair in shape.need)
        text = f"It needs {needs}, and no one node has all of that free."

    def stays_short(stays: Callable[[Task], bool], with_foreign: bool) -> bool:
        return bool(nodes) and all(
            node.capacity[name]
            - with_foreign * node.foreign.get(name, 0)
            - sum(_held(other, name) for other in node.tasks if stays(other))
            < amount
            for node in nodes
        )

    for held_reason, stays, who in (
        (Wait.PARENTS_HOLD, _is_blocked, "Parents that wait for their children hold the rest."),
        (Wait.ACTORS_HOLD, _stays, "Actors, placement groups or other programs hold the rest."),
    ):
        if stays_short(stays, held_reason is Wait.ACTORS_HOLD):
            holders = (
                other.id for node in nodes for other in node.tasks if stays(other) and _held(other, name)
            )
            return (
                held_reason,
                f"{text} {who}",
                figures | {"tasks": list(itertools.islice(holders, _MAX_NAMED))},
            )
    first = task.line.head()[4]
    if first.priority > task.priority:
        reason, figures["tasks"] = Wait.PRIORITY, [first.id]
    if reason == Wait.PRIORITY:
        text += f" Work with a priority above its {task.priority} goes first."
    elif reason == Wait.FAIR_SHARE:
        text += (
            f" Its job uses {task.line.member.share:.0%} of the cluster, and others are taking their share."
        )
    elif reason == Wait.POLICY:
        text += f" The policy chose node {shape.request.pinned_to}."
    if task.line.reservation is not None:
        text += f" Node {task.line.reservation.id} is being kept for it."
    return reason, text, figures


def _is_blocked(task: Task) -> bool:
    return task.blocked


def _stays(task: Task) -> bool:
    return task.blocked or task.line.shape.lasting


def _held(task: Task, name: str) -> int:
    return 0 if task.blocked and name == "CPU" else task.line.shape.amounts.get(name, 0)


def _free(node: Node, name: str, shape: Shape) -> int:
    room = node.room.get(name, 0)
    if name != "GPU":
        return room
    return min(room, max(node.devices) if shape.gpus <= UNIT else node.devices.count(UNIT) * UNIT)


def _figures(name: str, needed: int, available: int) -> dict[str, Any]:
    return {"resource": name, "needed": needed / UNIT, "available": max(0, available) / UNIT}


def _number(name: str, units: int) -> str:
    return f"{max(0, units) / UNIT / 2**30:.3g} GiB" if name == "memory" else f"{units / UNIT:g}"


def _amount(name: str, units: int) -> str:
    if name in ("CPU", "GPU"):
        return f"{_number(name, units)} {name}{'s' if units > UNIT else ''}"
    return f"{_number(name, units)} of {name}"
