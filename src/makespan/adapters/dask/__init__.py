"""Dask: a plugin on the scheduler holds ready tasks, and one on each worker records them."""

from makespan.adapters import Host, Uninstall


def install(host: Host) -> Uninstall:
    """Make every `distributed.Client` of this process, open now or later, a job of the session's run."""
    from makespan.adapters.dask.driver import Driver  # the scheduler and workers never need it

    return Driver(host).uninstall
