"""The scheduler as a pure state machine: events and a timestamp go in, decisions come out."""

from makespan.core.chooser import NodeChooser
from makespan.core.scheduler import Scheduler

__all__ = ["NodeChooser", "Scheduler"]
