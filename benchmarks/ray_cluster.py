"""A multi-node Ray cluster on this machine. Call `guard_engines()` first."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

OBJECT_STORE_BYTES = 600 << 20


@contextlib.contextmanager
def local_cluster(
    nodes: int = 4, cpus: int = 2, *, dashboard: bool = False, **node_options: Any
) -> Iterator[Any]:
    """Yields a `ray.cluster_utils.Cluster`. Programs join it through `RAY_ADDRESS=cluster.address`."""
    if not os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml")):
        raise RuntimeError("call benchmarks.guard.guard_engines() before starting Ray")
    from ray.cluster_utils import Cluster

    # Short, because Ray's socket paths begin with it.
    folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
    options = {"num_cpus": cpus, "object_store_memory": OBJECT_STORE_BYTES, **node_options}
    cluster = Cluster()
    try:
        cluster.add_node(include_dashboard=dashboard, dashboard_port=0, temp_dir=folder, **options)
        for _ in range(nodes - 1):
            cluster.add_node(**options)
        yield cluster
    finally:
        cluster.shutdown()
        shutil.rmtree(folder, ignore_errors=True)
