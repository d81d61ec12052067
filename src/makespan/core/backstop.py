"""Ends a standstill in which our books say that the cluster is full and the engine says that it is not.

A task that was just placed also shows as free while its worker starts. So one task is released at a time,
and ever more slowly until something finishes.
"""

from collections.abc import Callable

from makespan.core import foreign
from makespan.core.amounts import Units, add
from makespan.core.claims import Claims
from makespan.core.ledger import Ledger
from makespan.core.nodes import Node, Shape, devices_fit
from makespan.core.state import DONE, SECOND, Cluster, Line, Task, Trial
from makespan.model.reasons import Place, Wait

_STANDSTILL_NS = 5 * SECOND
_MAX_DOUBLINGS = 4
_LACK_OF_ROOM = (Wait.RESOURCES, Wait.PRIORITY, Wait.FAIR_SHARE, Wait.POLICY)


class Backstop:
    def __init__(
        self, ledger: Ledger, claims: Claims, release: Callable[[Task, Node | None, str], object]
    ) -> None:
        self._ledger = ledger
        self._claims = claims
        self._release = release

    def run(self, cluster: Cluster, lines: list[Line]) -> None:
        """`lines` have just been found unable to go on."""
        now_ns, trial = self._ledger.now_ns, cluster.trial
        if trial is not None and trial.finishes != cluster.finishes:
            cluster.trial = None
            if trial.task.state == DONE and trial.finishes + 1 == cluster.finishes:
                # The room was real and nothing else has changed, so the next need not wait.
                self._release_one(cluster, lines, trial.rooms, 0, now_ns)
            return
        tries = 0 if trial is None else trial.tries
        since_ns = now_ns - (_STANDSTILL_NS << min(tries, _MAX_DOUBLINGS))
        if cluster.just_reported and max(cluster.started_ns, cluster.finished_ns) <= since_ns:
            rooms = {node: foreign.steady_room(node, now_ns) for node in cluster.just_reported}
            self._release_one(cluster, lines, rooms, tries + 1, now_ns - _STANDSTILL_NS)

    def _release_one(
        self, cluster: Cluster, lines: list[Line], rooms: dict[Node, Units], tries: int, ready_by_ns: int
    ) -> None:
        stuck = [
            line
            for line in lines
            if line.ready and line.reason in _LACK_OF_ROOM and line.served_ns <= ready_by_ns
        ]
        for line in sorted(stuck, key=lambda line: (line.served_ns, line.head())):
            task, shape = self._claims.next_task(line), line.shape
            if not self._claims.leaves_pooled_room(line):
                continue
            usable = {
                node: room
                for node, room in rooms.items()
                if cluster.nodes.by_id.get(node.id) is node and self._claims.may_use(task, node)
            }
            if found := _room_for(shape, usable):
                self._release(task, None if shape.engine_places else next(iter(found)), Place.BACKSTOP.value)
                cluster.trial = Trial(task, found, cluster.finishes, tries)
                return


def _room_for(shape: Shape, rooms: dict[Node, Units]) -> dict[Node, Units]:
    """The one node that shows room for it, or for a group all that do together."""
    if shape.request.kind == "group":
        pooled: Units = {}
        for room in rooms.values():
            add(pooled, room.items(), 1)
        return rooms if _covers(pooled, shape) else {}
    for node, room in sorted(rooms.items(), key=lambda pair: (bool(pair[0].devices), pair[0].load)):
        if not (_covers(room, shape) and shape.could_fit(node)):
            continue
        # A report adds up the parts of GPUs, and knows nothing of learned memory.
        is_split = (
            shape.gpus and not devices_fit(node.devices, shape.gpus) and room["GPU"] <= node.room["GPU"]
        )
        if not (is_split or (shape.learned_memory and shape.lacks_memory(node))):
            return {node: room}
    return {}


def _covers(room: Units, shape: Shape) -> bool:
    return all(room.get(name, 0) >= amount for name, amount in shape.need)
