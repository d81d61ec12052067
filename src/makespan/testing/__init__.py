"""A kit for policy authors: run a policy in the real scheduler, on a made-up cluster and clock."""

from makespan.testing.checks import check_policy
from makespan.testing.cluster import FakeCluster, FakeTask

__all__ = ["FakeCluster", "FakeTask", "check_policy"]
