"""Replacing attributes of an engine's objects, and putting them back."""

from collections.abc import Callable
from typing import Any

_MISSING = object()


class Patches:
    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object, object]] = []

    def wrap(self, owner: object, name: str, make: Callable[[Any], object]) -> None:
        """Replace an attribute by `make(original)`."""
        replacement = make(getattr(owner, name))
        self._replaced.append((owner, name, vars(owner).get(name, _MISSING), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._replaced:
            owner, name, before, replacement = self._replaced.pop()
            if vars(owner).get(name) is not replacement:
                continue  # somebody else has wrapped ours, and still calls it
            if before is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
