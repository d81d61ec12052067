"""One line on stderr that says how far long work has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_S = 1.5
_TERMINAL_INTERVAL_S, _LOG_INTERVAL_S = 0.2, 10.0


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Quick work shows nothing. A terminal's line is rewritten, and a log gets one now and then."""
    on_terminal = sys.stderr.isatty()
    due_s = time.monotonic() + (_QUIET_S if on_terminal else _LOG_INTERVAL_S)
    shown = False

    def show(text: str) -> None:
        nonlocal due_s, shown
        if (now_s := time.monotonic()) >= due_s:
            due_s, shown = now_s + (_TERMINAL_INTERVAL_S if on_terminal else _LOG_INTERVAL_S), True
            print(f"\r{text}\x1b[K" if on_terminal else f"{text}\n", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown and on_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
