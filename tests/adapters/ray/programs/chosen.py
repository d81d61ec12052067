from makespan.model.policy import Policy


class Chosen(Policy):
    """Does what a function's name says."""

    def task_key(self, task):
        return -task.sequence if task.function.endswith("last_in_first_out") else 0

    def place(self, task, nodes):
        ids = sorted(node.id for node in nodes.including_busy())
        if task.function.endswith(("last_in_first_out", "OnLastNode")):
            return ids[-1]
        return ids[0] if task.function.endswith("on_first_node") else None
