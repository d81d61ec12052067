"""How the service reports what happens, so that an embedded one needs no logging library."""

from typing import Literal, Protocol

Level = Literal["info", "warning", "error"]


class Log(Protocol):
    def __call__(self, level: Level, event: str, **fields: object) -> None: ...


def discard(level: Level, event: str, **fields: object) -> None:
    """An embedded service's log: its one job hears of every problem through its own connection."""
