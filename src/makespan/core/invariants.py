"""Recounts the core's running totals from its tasks."""

from collections import Counter

from makespan.core.amounts import UNIT, Units, add
from makespan.core.nodes import Node
from makespan.core.state import DONE, EARLY, PASSED, READY, RUNNING, WAITING, Cluster, Line, Task


def check(clusters: list[Cluster], live_tasks: int, released: int) -> None:
    tasks = [task for cluster in clusters for job in cluster.jobs.values() for task in job.tasks.values()]
    _same("unfinished tasks", live_tasks, len(tasks))
    _same("released tasks", released, sum(task.state in (RUNNING, PASSED, EARLY) for task in tasks))
    for cluster in clusters:
        _check_cluster(cluster)


def _check_cluster(cluster: Cluster) -> None:
    by_line: dict[Line, list[Task]] = {}
    floating: Units = {}
    for job in cluster.jobs.values():
        tasks = job.tasks.values()
        owners = Counter(task.client for task in tasks)
        _same("tasks by client", dict(owners), {client: client.live for client in job.clients if client.live})
        _same("blocked tasks", job.blocked, sum(task.blocked for task in tasks))
        _same("tasks passed on", job.passed_on, sum(task.state == PASSED for task in tasks))
        for task in tasks:
            by_line.setdefault(task.line, []).append(task)
            _same(f"inputs of {task.id}", task.missing, sum(dep.state != DONE for dep in task.deps))
            if task.state <= READY:
                _same(f"whether {task.id} waits for inputs", task.state == WAITING, task.missing > 0)
            elif task.state != PASSED and task.stream is None:
                _same(f"whether {task.id} is early", task.state == EARLY, task.missing > 0)
            if task.node is not None:
                _same(f"the node of {task.id}", cluster.nodes.by_id.get(task.node.id), task.node)
                _same(f"whether its node knows {task.id}", task in task.node.tasks, True)
            elif task.state == RUNNING and not task.line.shape.lasting:
                add(floating, task.line.shape.kept if task.blocked else task.line.shape.need, 1)
    _same("load on unknown nodes", cluster.floating, floating)
    _same("waiting lines", dict(cluster.waiting), {line: None for line in by_line if line.ready})
    _same("shapes in use", cluster.shapes_in_use, {line.shape: None for line in by_line})
    _same("reservations for nothing", [line for line in cluster.reserving if not line.ready], [])
    for line, members in by_line.items():
        states = Counter(task.state for task in members)
        counted = (len(members), states[READY], states[RUNNING])
        _same("a line's counts", (line.live, line.ready, line.running), counted)
        _same("a line's heap", sum(entry[4].entry is entry for entry in line.heap), line.ready)
        _same("a line's slots", line.slots, sum(stream.slots for stream in line.streams.values()))
    for queue in cluster.queues.values():
        queue_used: Units = {}
        for member in filter(None, (job.members.get(queue.name) for job in cluster.jobs.values())):
            used: Units = {}
            for line in member.lines.values():
                alone = [task for task in by_line[line] if task.state == RUNNING and task.stream is None]
                add(used, line.shape.need, line.slots + sum(not task.blocked for task in alone))
            _same("a job's share", member.used, used)
            add(queue_used, used.items(), 1)
        _same(f"the share of queue {queue.name}", queue.used, queue_used)
    room: Units = {}
    for node in cluster.nodes.by_id.values():
        _check_node(node)
        add(room, node.room.items(), 1)
    _same("the cluster's room", _nonzero(cluster.nodes.room), room)


def _check_node(node: Node) -> None:
    room = dict(node.capacity)
    add(room, node.foreign.items(), -1)
    gpus = node.capacity.get("GPU", 0)
    devices = [min(UNIT, gpus - index * UNIT) for index in range(len(node.devices))]
    learned_memory = 0
    for task in node.tasks:
        shape = task.line.shape
        _same(f"the state of {task.id}", (task.state, task.node), (RUNNING, node))
        if task.stream is None:
            add(room, shape.kept if task.blocked else shape.need, -1)
            learned_memory += 0 if task.blocked else shape.learned_memory
        for index in task.devices:
            devices[index] -= min(UNIT, shape.gpus)
    for stream in dict.fromkeys(task.stream for task in node.tasks if task.stream is not None):
        runnable = sum(not task.missing for task in stream.tasks)
        _same("a stream's followers", stream.unready, len(stream.tasks) - runnable)
        _same("whether a stream's slots are in use", 0 < stream.slots <= runnable, True)
        add(room, stream.line.shape.need, -stream.slots)
    _same(f"room on {node.id}", _nonzero(node.room), room)
    _same(f"GPUs of {node.id}", node.devices, devices)
    _same(f"learned memory on {node.id}", node.learned_memory, learned_memory)


def _nonzero(units: Units) -> Units:
    return {name: amount for name, amount in units.items() if amount}


def _same(what: str, kept: object, counted: object) -> None:
    if kept != counted:
        raise AssertionError(f"{what}: the books say {kept!r}, a recount says {counted!r}")
