"""The classic protocol's answers for one connection, which has nodes of its own."""

from collections.abc import Callable

from makespan.core import NodeChooser
from makespan.model.errors import UserError
from makespan.protocol import classic
from makespan.protocol.framing import ProtocolError

# Roughly what the chooser keeps, so that these nodes count against the service's memory limit.
_BYTES_PER_NODE = 1_000
_BYTES_PER_RESOURCE = 200


class ClassicNodes:
    def __init__(self, chooser: NodeChooser, report: Callable[[str], None]) -> None:
        self.held_bytes = 0
        self._chooser = chooser
        self._report = report
        self._bytes_by_node: dict[int, int] = {}

    def answer(self, payload: bytes) -> bytes:
        """A bad request gets 0x01, since its client would exit if the connection closed."""
        try:
            request = classic.decode(payload)
            if type(request) is classic.Schedule:
                node = self._chooser.choose(request.resources)
                for text in self._chooser.take_reports():
                    self._report(text)
                return classic.REFUSED if node is None else classic.chosen(node)
            if type(request) is classic.AddNode:
                self._chooser.add(request.node, request.available)
                size_bytes = _BYTES_PER_NODE + _BYTES_PER_RESOURCE * len(request.available) + len(payload)
                self.held_bytes += size_bytes - self._bytes_by_node.get(request.node, 0)
                self._bytes_by_node[request.node] = size_bytes
            elif type(request) is classic.RemoveNode:
                self._chooser.remove(request.node)
                self.held_bytes -= self._bytes_by_node.pop(request.node, 0)
        except (ProtocolError, UserError):
            return classic.REFUSED
        return classic.DONE
