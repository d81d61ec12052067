"""The policies that ship with makespan. They use nothing that a user's policy could not."""

from makespan.model.policy import Candidates, NodeView, Policy, SortKey, TaskView

_LARGE_RESULT_BYTES = 1 << 20


class Fifo(Policy):
    """In order of submission, on the least loaded node."""

    sends_ahead = True
    lends_slots = True


class ShortestQueue(Fifo):
    """In order of submission, on the node with the fewest tasks, whatever their size."""

    def node_key(self, node: NodeView) -> SortKey:
        return (node.running, node.given)


class Pack(Fifo):
    """Fills one node before the next, which keeps whole nodes free for large requests or to scale down."""

    def node_key(self, node: NodeView) -> SortKey:
        return (-node.load, -node.running, node.free.get("CPU", 0.0))


class Spread(Policy):
    """Evens out the load, also of tasks and actors that ask for nothing."""

    sends_ahead = True

    def node_key(self, node: NodeView) -> SortKey:
        return (node.load, node.running, node.given)


class CriticalPath(Fifo):
    """Longest remaining path first, near large inputs. Without estimates, in order of submission."""

    gathers_bursts = True

    def task_key(self, task: TaskView) -> SortKey:
        # Consumers of large results free memory, and children free the workers that wait for them.
        return (task.retained_bytes < _LARGE_RESULT_BYTES, -task.depth, -task.rank_ns)

    def place(self, task: TaskView, nodes: Candidates) -> NodeView | None:
        inputs = task.input_bytes
        if not inputs:
            return None
        may_use_gpu_node = bool(next(iter(nodes)).total.get("GPU"))
        for node_id in sorted(inputs, key=inputs.__getitem__, reverse=True):
            node = nodes.get(node_id)
            if node is not None and (may_use_gpu_node or not node.total.get("GPU")):
                return node
        return None
