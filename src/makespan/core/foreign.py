"""Reconciles our bookings with what the engine says is in use.

A report lags and includes our own tasks, so only load that none of our recent bookings explains, and
that lasts, is taken for another program's. It is believed slowly and forgotten at once.
"""

from makespan.core.amounts import Units, add
from makespan.core.ledger import Ledger
from makespan.core.nodes import Node
from makespan.core.state import SECOND, Cluster

_REPORT_LAG_NS = 3 * SECOND // 2
_LASTING_NS = 9 * SECOND // 10
_EXPIRY_NS = 5 * SECOND
# By then the engine has either shown an actor or group in its reports, or been unable to place it.
_SETTLING_NS = 4 * SECOND


def reconcile(cluster: Cluster, node: Node, available: Units, now_ns: int) -> None:
    cluster.reports_usage = True
    if now_ns - node.peak_since_ns >= _REPORT_LAG_NS:
        node.earlier_peak, node.peak, node.peak_since_ns = node.peak, dict(node.booked), now_ns
    if now_ns - cluster.floating_peak_since_ns >= _REPORT_LAG_NS:
        cluster.floating_peaks = (dict(cluster.floating), cluster.floating_peaks[0])
        cluster.floating_peak_since_ns = now_ns
    unexplained = {}
    for name, capacity in node.capacity.items():
        ours = max(node.peak.get(name, 0), node.earlier_peak.get(name, 0))
        ours += max(peak.get(name, 0) for peak in cluster.floating_peaks)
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
