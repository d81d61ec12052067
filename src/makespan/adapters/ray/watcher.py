"""Learns that results exist, without fetching them."""

import threading
import time
from collections.abc import Callable
from typing import Any

from makespan.adapters.ray import private


class Watcher:
    """Calls back on one of Ray's threads, where nothing may block."""

    def watch(self, ref: Any, callback: Callable[[Any], None]) -> None:
        private.watch_ref(ref, callback)

    def close(self) -> None:
        pass


class WaitingWatcher(Watcher):
    """For releases of Ray whose only callback fetches the value: a thread waits on all refs at once."""

    def __init__(self) -> None:
        self._callbacks: dict[Any, list[Callable[[Any], None]]] = {}
        self._lock = threading.Lock()
        self._news: private.Gate | None = None
        self._closed = False
        self._thread: threading.Thread | None = None

    def watch(self, ref: Any, callback: Callable[[Any], None]) -> None:
        with self._lock:
            self._callbacks.setdefault(ref, []).append(callback)
            self._interrupt()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="makespan-watcher", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._interrupt()
        if self._thread is not None:
            self._thread.join(timeout=2.0)
        self._notify(list(self._callbacks))
        self._callbacks.clear()

    def _interrupt(self) -> None:
        if self._news is not None:
            self._news.open()
            self._news = None

    def _run(self) -> None:
        while self._wait_once():
            pass

    def _wait_once(self) -> bool:
        with self._lock:
            if self._closed:
                return False
            news = self._news = private.Gate()
            refs = list(self._callbacks)
        private.stock("wait")(private.worker.core_worker, [*refs, news.ref], 1, 60_000, False)
        self._notify(refs)
        time.sleep(len(refs) * 1e-5)  # each round costs as much as there are refs
        return True

    def _notify(self, refs: list[Any]) -> None:
        if refs:
            for ref in private.stock("wait")(private.worker.core_worker, refs, len(refs), 0, False)[0]:
                with self._lock:
                    callbacks = self._callbacks.pop(ref, ())
                for callback in callbacks:
                    callback(None)


def new_watcher() -> Watcher:
    return Watcher() if private.can_watch_refs else WaitingWatcher()
