"""The program's side: each client that connects brings the plugin to its scheduler."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import distributed
from distributed.comm import get_address_host

from makespan.adapters import Host
from makespan.adapters.dask import notes
from makespan.adapters.dask.plugin import attach_client, detach_client
from makespan.adapters.patches import Patches
from makespan.model.errors import warn_once

_DETACH_TIMEOUT_S = 10


class Driver:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._patches = Patches()
        self._installed = True
        self._patches.wrap(distributed.Client, "_start", self._attaching)
        self._patches.wrap(distributed.Client, "_close", self._draining)
        notes.start(self)
        for client in list(distributed.Client._instances):
            if client.status == "running":
                _run_for(client, self._attach, timeout_s=None)

    def uninstall(self) -> None:
        self._installed = False
        self._patches.undo()
        notes.stop(self)
        for client in list(notes.attached):
            if client.status == "running":
                with contextlib.suppress(Exception):  # the scheduler has gone, and holds nothing
                    _run_for(client, _detach, _DETACH_TIMEOUT_S)
        notes.attached.clear()

    def _attaching(self, start: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start)
        async def _start(client: Any, *args: Any, **kwargs: Any) -> Any:
            started = await start(client, *args, **kwargs)
            await self._attach(client)
            return started

        return _start

    def _draining(self, close: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(close)
        async def _close(client: Any, *args: Any, **kwargs: Any) -> Any:
            if notes.attached.pop(client, None) is not None:
                # On the loop itself: no thread can be started while the interpreter exits.
                with contextlib.suppress(Exception):
                    self._host.drain()
            return await close(client, *args, **kwargs)

        return _close

    async def _attach(self, client: Any) -> None:
        # A worker's own client submits for the job of the task that uses it.
        if not self._installed or client.id.startswith("Client-worker-") or client.scheduler_comm is None:
            return
        try:
            address = client.scheduler_comm.comm.local_address
            host = "127.0.0.1" if address.startswith("inproc:") else get_address_host(address)
            settings = await asyncio.to_thread(self._host.join, "dask", distributed.__version__, host)
            await client._run_on_scheduler(attach_client, client.id, settings.to_text())
            notes.attached[client] = client.scheduler_comm
        except Exception as error:
            warn_once(
                "dask",
                f"cannot attach to Dask's scheduler ({error!r}). Dask schedules this job, and it is not "
                "recorded. The scheduler needs the same version of makespan as this program.",
            )


async def _detach(client: Any) -> None:
    await client._run_on_scheduler(detach_client, client.id)


def _run_for(client: Any, function: Callable[..., Any], timeout_s: float | None) -> None:
    """An asynchronous client's loop is this thread's, so it cannot be waited for."""
    if client.asynchronous:
        client.loop.add_callback(function, client)
    else:
        client.sync(function, client, callback_timeout=timeout_s)
