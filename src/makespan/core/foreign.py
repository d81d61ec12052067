"""Reconciles our bookings with what the engine says is in use.

A report lags and includes our own tasks, so only load that none of our recent bookings explains, and
that lasts, is taken for another program's. It is believed slowly and forgotten at once.
"""

import functools

from makespan.core.amounts import Units, add
from makespan.core.ledger import Ledger
from makespan.core.nodes import Node
from makespan.core.state import SECOND, Cluster

_REPORT_LAG_NS = 3 * SECOND // 2
_LASTING_NS = 9 * SECOND // 10
_EXPIRY_NS = 5 * SECOND
# By then the engine has either shown an actor or group in its reports, or been unable to place it.
_SETTLING_NS = 4 * SECOND
_STEADY_NS = 3 * SECOND


def reconcile(cluster: Cluster, node: Node, available: Units, now_ns: int) -> None:
    cluster.reports_usage = True
    cluster.just_reported[node] = None
    if now_ns - node.peak_since_ns >= _REPORT_LAG_NS:
        node.earlier_peak, node.peak, node.peak_since_ns = node.peak, dict(node.booked), now_ns
    if now_ns - cluster.floating_peak_since_ns >= _REPORT_LAG_NS:
        cluster.floating_peaks = (dict(cluster.floating), cluster.floating_peaks[0])
        cluster.floating_peak_since_ns = now_ns
    _note_report(node, available, now_ns)
    set_absent(cluster, node, _absent(node, now_ns))
    unexplained = {}
    for name, capacity in node.capacity.items():
        ours = max(node.peak.get(name, 0), node.earlier_peak.get(name, 0))
        ours += max(peak.get(name, 0) for peak in cluster.floating_peaks)
        # The engine may have run a task here that we booked on another node.
        ours += cluster.absent.get(name, 0)
        if (amount := capacity - available.get(name, 0) - ours) > 0:
            unexplained[name] = amount
    if not node.unexplained or now_ns - node.unexplained_since_ns >= _LASTING_NS:
        foreign = _least(node.unexplained, unexplained)
        node.unexplained, node.unexplained_since_ns = unexplained, now_ns
    else:
        foreign = _least(node.foreign, unexplained)
        node.unexplained = _least(node.unexplained, unexplained)
    set_foreign(cluster, node, foreign)
    if foreign:
        cluster.foreign_reported_ns[node] = now_ns


def _note_report(node: Node, available: Units, now_ns: int) -> None:
    reports = node.reports
    if reports and now_ns - reports[-1][0] > _EXPIRY_NS:
        reports.clear()
    if reports and now_ns - reports[-1][0] < _LASTING_NS:
        reports[-1] = (reports[-1][0], _least(reports[-1][1], available))
    else:
        reports.append((now_ns, available))
    while len(reports) > 1 and now_ns - reports[1][0] >= _STEADY_NS:
        del reports[0]


def steady_room(node: Node, now_ns: int) -> Units:
    """What every report of the last few seconds has shown free."""
    if now_ns - node.reports[0][0] < _STEADY_NS:
        return {}
    return functools.reduce(_least, (available for _, available in node.reports))


def _absent(node: Node, now_ns: int) -> Units:
    """What has been booked for a while, and reported free all that time."""
    steady = steady_room(node, now_ns)
    if all(
        amount <= node.capacity.get(name, 0) - node.booked.get(name, 0) for name, amount in steady.items()
    ):
        return {}
    absent = {name: amount - node.capacity.get(name, 0) for name, amount in steady.items()}
    for task in node.tasks:
        if task.stream is None and not task.blocked and now_ns - task.since_ns >= _STEADY_NS:
            add(absent, task.line.shape.need, 1)
    return {name: amount for name, amount in absent.items() if amount > 0 and name in steady}


def set_absent(cluster: Cluster, node: Node, absent: Units) -> None:
    add(cluster.absent, node.absent.items(), -1)
    add(cluster.absent, absent.items(), 1)
    node.absent = absent


def set_foreign(cluster: Cluster, node: Node, foreign: Units) -> None:
    add(cluster.foreign, node.foreign.items(), -1)
    add(cluster.foreign, foreign.items(), 1)
    cluster.nodes.set_foreign(node, foreign)
    cluster.foreign_reported_ns.pop(node, None)


def expire(cluster: Cluster, ledger: Ledger) -> None:
    """Forgets load that is no longer reported."""
    while cluster.foreign_reported_ns:
        node, reported_ns = next(iter(cluster.foreign_reported_ns.items()))
        if ledger.now_ns < reported_ns + _EXPIRY_NS:
            cluster.wake_at(reported_ns + _EXPIRY_NS)
            break
        node.unexplained = {}
        set_foreign(cluster, node, {})
    while cluster.settling_tasks and cluster.reports_usage:
        task = next(iter(cluster.settling_tasks))
        if ledger.now_ns < task.since_ns + _SETTLING_NS:
            cluster.wake_at(task.since_ns + _SETTLING_NS)
            break
        ledger.settle(task)


def _least(first: Units, second: Units) -> Units:
    return {name: min(amount, second[name]) for name, amount in first.items() if name in second}
