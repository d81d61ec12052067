"""Saves what the service learns, in a thread, so that no decision waits for a disk."""

import asyncio

from makespan.predict import History
from makespan.server.log import Log

_SAVE_EVERY_S = 30.0


class HistoryKeeper:
    def __init__(self, history: History, log: Log) -> None:
        self.estimator = history.load()
        self._history = history
        self._log = log
        self._wanted = asyncio.Event()
        self._closing = False
        self._saver = asyncio.create_task(self._keep_saving())

    def save_soon(self) -> None:
        self._wanted.set()

    async def close(self) -> None:
        self._closing = True
        self._wanted.set()
        await self._saver

    async def _keep_saving(self) -> None:
        last = False
        while not last:
            timer = asyncio.get_running_loop().call_later(_SAVE_EVERY_S, self._wanted.set)
            await self._wanted.wait()
            timer.cancel()
            self._wanted.clear()
            last = self._closing
            changes = self.estimator.take_changes()
            if changes and not await asyncio.to_thread(self._history.save, changes):
                self._log("warning", "history_not_saved", advice="check that MAKESPAN_HOME can be written")
