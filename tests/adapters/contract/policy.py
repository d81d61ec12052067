"""A policy that no engine would follow by itself."""

from pathlib import Path

from makespan.model.policy import Policy


class Backwards(Policy):
    """Last in, first out, and all on the node that the file `pin` names, however idle the others are."""

    def task_key(self, task):
        return -task.sequence

    def place(self, task, nodes):
        pinned = Path("pin").read_text()
        return next((node for node in nodes.including_busy() if node.id == pinned), None)
