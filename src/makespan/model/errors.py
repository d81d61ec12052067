"""Failures that are the user's to fix, and warnings that must not repeat."""

import contextlib
import importlib
import sys
from types import ModuleType

_warned_topics: set[str] = set()


class UserError(Exception):
    """A mistake in a command, file or setting. The message names the cause and what to do next."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} cannot be imported ({error}). "
            f"In a clone of makespan, install it with: pip install '.[{extra}]'"
        ) from error


def warn_once(topic: str, text: str) -> None:
    """Print one line on stderr. Not `warnings.warn`: a program's filters could turn that into an error."""
    if topic not in _warned_topics:
        _warned_topics.add(topic)
        with contextlib.suppress(OSError, ValueError):
            print(f"makespan: warning: {text}", file=sys.stderr, flush=True)
