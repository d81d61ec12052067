"""The Ray adapter. A task is held in the process that submits it, and released with a node affinity."""

from makespan.adapters import Host, Uninstall
from makespan.model.errors import warn_once


def install(host: Host) -> Uninstall:
    try:
        from makespan.adapters.ray import private

        private.check()
    except Exception as error:
        import ray

        warn_once(
            "ray-unsupported",
            f"Ray {ray.__version__} is not supported ({error}). The job runs unscheduled and unrecorded.",
        )
        return lambda: None
    from makespan.adapters.ray import driver

    driver.start(host)
    return driver.stop
