"""While nothing waits, lends clients a free slot, so that a lone task starts without a round trip."""

from makespan.core.amounts import UNIT
from makespan.core.ledger import Ledger
from makespan.core.nodes import Request
from makespan.core.state import RUNNING, Client, Cluster
from makespan.model.decisions import Loan

# Loans are not booked, so each one risks a moment's overbooking. They go to the latest submitters.
_MAX_BORROWERS = 8
_SLOT = Request((("CPU", UNIT),))


def note_borrower(client: Client, ledger: Ledger) -> None:
    if client.info.takes_loans and ledger.policy.lends_slots:
        borrowers = client.job.cluster.borrowers
        borrowers[client] = None
        borrowers.move_to_end(client)
        if len(borrowers) > _MAX_BORROWERS:
            _end(borrowers.popitem(last=False)[0], ledger)


def review_loans(cluster: Cluster, ledger: Ledger) -> None:
    if cluster.waiting:
        for client in cluster.borrowers:
            _end(client, ledger)
        return
    shape = cluster.shape_of(_SLOT)
    for client in cluster.borrowers:
        node, queue, task = client.loan, client.member.queue, client.lent_task
        if node is not None and task is not None and task.state == RUNNING and task.node is node:
            continue
        if "CPU" in queue.cap and queue.used.get("CPU", 0) + UNIT > queue.cap["CPU"]:
            _end(client, ledger)
        elif node is None or not shape.fits(node):
            pooled = not (cluster.floating or cluster.settling) or cluster.pooled_room("CPU") >= UNIT
            node = cluster.nodes.first_with_room(shape) if pooled else None
            if node is None:
                _end(client, ledger)
            else:
                client.loan = node
                ledger.counters.loans += 1
                ledger.send(client, Loan(node.id, {"CPU": 1.0}))


def _end(client: Client, ledger: Ledger) -> None:
    if client.loan is not None:
        client.loan = client.lent_task = None
        ledger.send(client, Loan(None))
