"""Describes a cluster for `makespan status`, at a cost that does not grow with its queued tasks."""

from makespan.core.amounts import UNIT, Units, add, dominant_share, to_resources
from makespan.core.nodes import Node
from makespan.core.state import Cluster, Job, Line
from makespan.model.config import QueueConfig, SchedulerConfig
from makespan.model.status import ClusterStatus, JobStatus, NodeStatus, QueueStatus


def describe(cluster: Cluster, config: SchedulerConfig) -> ClusterStatus:
    queues = config.queues | {name: queue.config for name, queue in cluster.queues.items()}
    return ClusterStatus(
        cluster=cluster.name,
        total=to_resources(cluster.nodes.capacity),
        nodes=[_node(node) for node in cluster.nodes.by_id.values()],
        queues=[_queue(cluster, name, settings) for name, settings in queues.items()],
        jobs=[_job(job) for job in cluster.jobs.values()],
    )


def _node(node: Node) -> NodeStatus:
    return NodeStatus(
        node=node.id,
        host=node.host,
        labels=dict(node.labels),
        total=node.total,
        free={name: node.free.get(name, 0.0) for name in node.capacity},
        foreign=to_resources(node.foreign),
        gpus_free=[max(0, free) / UNIT for free in node.devices],
        tasks=len(node.tasks),
        reserved_for=None if node.reserved is None else node.reserved.head()[4].function,
    )


def _queue(cluster: Cluster, name: str, config: QueueConfig) -> QueueStatus:
    used = cluster.queues[name].used if name in cluster.queues else {}
    members = [job.members[name] for job in cluster.jobs.values() if name in job.members]
    lines = [line for member in members for line in member.lines.values()]
    return QueueStatus(
        queue=name,
        weight=config.weight,
        cap=dict(config.cap),
        used=to_resources(used),
        share=dominant_share(used, cluster.nodes.capacity),
        ready=sum(line.ready for line in lines),
        running=sum(line.running for line in lines),
    )


def _job(job: Job) -> JobStatus:
    used: Units = {}
    lines: list[Line] = []
    for member in job.members.values():
        add(used, member.used.items(), 1)
        lines += member.lines.values()
    ready, running = sum(line.ready for line in lines), sum(line.running for line in lines) + job.passed_on
    return JobStatus(
        job=job.info.job,
        name=job.info.name,
        engine=job.info.engine,
        queue=next(iter(job.members)),
        priority=job.info.priority,
        clients=len(job.clients),
        used=to_resources(used),
        share=dominant_share(used, job.cluster.nodes.capacity),
        waiting_for_inputs=len(job.tasks) - ready - running,
        ready=ready,
        running=running,
        blocked=job.blocked,
        finished=job.finished,
    )
