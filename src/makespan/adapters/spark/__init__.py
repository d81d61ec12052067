"""Spark: a small Java part in the driver's JVM holds tasks, and this process speaks for it."""

from makespan.adapters import Host, Uninstall


def install(host: Host) -> Uninstall:
    """Attach to every `SparkContext` of this process, running now or started later."""
    from makespan.adapters.spark.driver import Driver  # `submit` must not import pyspark

    return Driver(host).uninstall
