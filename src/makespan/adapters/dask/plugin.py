"""The ways onto Dask's scheduler: a plugin for a standing cluster, and two calls for a program's client."""

from typing import Any

from distributed import SchedulerPlugin

from makespan.adapters.dask.tracker import STANDING_PLUGIN, Tracker
from makespan.client.connect import service_endpoint
from makespan.model.errors import warn_once
from makespan.model.job import JobSettings


class MakespanPlugin(SchedulerPlugin):
    """Has the service at `server` (`HOST:PORT`) schedule the tasks of every client of this cluster."""

    name = STANDING_PLUGIN

    def __init__(self, server: str) -> None:
        self.service = service_endpoint(server)

    async def start(self, scheduler: Any) -> None:
        try:
            Tracker.of(scheduler)
        except NotImplementedError as error:
            warn_once("dask-version", f"{error}. Dask's own scheduler stays in charge.")


async def attach_client(client: str, settings: str, dask_scheduler: Any) -> None:
    await Tracker.of(dask_scheduler).attach(client, JobSettings.from_text(settings))


def detach_client(client: str, dask_scheduler: Any) -> None:
    if tracker := dask_scheduler.plugins.get(Tracker.name):
        tracker.remove_client(dask_scheduler, client)
