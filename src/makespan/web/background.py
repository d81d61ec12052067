"""Slow work runs in threads, once for all who ask, and its results are kept."""

import asyncio
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_ANSWER_WITHIN_S = 0.5
_ABANDONED_AFTER_S = 5.0


class Pending(Exception):
    """The work goes on. The client gets 202 and asks again."""

    def __init__(self, doing: str, fraction: float | None) -> None:
        self.doing = doing
        self.fraction = fraction


class _Abandoned(Exception):
    pass


class Work:
    """One piece of work, as its own function sees it."""

    def __init__(self, doing: str, version: Hashable) -> None:
        self.doing = doing
        self.version = version
        self.fraction: float | None = None
        self.asked_s = time.monotonic()
        self.collected = False
        self.future: Future[Any] = Future()

    def progress(self, fraction: float) -> None:
        """Also where work that nobody waits for any more ends."""
        self.fraction = fraction
        if time.monotonic() - self.asked_s > _ABANDONED_AFTER_S:
            raise _Abandoned

    def run(self, function: Callable[["Work"], Any]) -> None:
        self.future.set_running_or_notify_cancel()
        try:
            self.future.set_result(function(self))
        except BaseException as error:
            self.future.set_exception(error)

    def answers(self, version: Hashable) -> bool:
        """Work on an older version still answers once, or a growing run would outpace every answer."""
        if not self.future.done():
            return True
        if error := self.future.exception():
            return not self.collected and not isinstance(error, _Abandoned)
        just_ended = not self.collected and time.monotonic() - self.asked_s < _ABANDONED_AFTER_S
        return self.version == version or just_ended


class Background:
    def __init__(self) -> None:
        self._by_kind: dict[str, OrderedDict[Hashable, Work]] = defaultdict(OrderedDict)

    async def result(
        self, kind: str, key: Hashable, version: Hashable, function: Callable[[Work], T], keep: int
    ) -> T:
        """`kind` says what is being done. The `keep` latest results of each kind stay in memory."""
        kept = self._by_kind[kind]
        work = kept.get(key)
        if work is None or not work.answers(version):
            work = kept[key] = Work(kind, version)
            # A daemon, so that Ctrl-C does not wait for it.
            threading.Thread(target=work.run, args=(function,), daemon=True).start()
        kept.move_to_end(key)
        for finished in [other for other in list(kept)[:-keep] if kept[other].future.done()]:
            del kept[finished]
        work.asked_s = time.monotonic()
        if not work.future.done():
            waiter = asyncio.wrap_future(work.future)
            await asyncio.wait([waiter], timeout=_ANSWER_WITHIN_S)
            if not waiter.cancel():
                waiter.exception()  # or asyncio logs it as never retrieved
        if not work.future.done():
            raise Pending(work.doing, work.fraction)
        work.collected = True
        result: T = work.future.result()
        return result
