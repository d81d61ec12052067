"""Weighted call stacks: what every profiler's output becomes, so that any number can be merged and drawn."""

import os
import re
from collections.abc import Iterable, Iterator

import msgspec

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
NO_PYTHON_FRAME = "(no Python frame)"
_LABEL = re.compile(r"(.*?) \((.*):(\d+)\)", re.DOTALL)

Stack = tuple[str, ...]


class Track(msgspec.Struct, array_like=True):
    """One thread's stacks in order of time, or any other group of stacks."""

    name: str
    thread: int | None = None
    # Indices into the capture's frames, outermost first.
    stacks: list[list[int]] = []
    # Nanoseconds or bytes.
    weights: list[int] = []
    # Samples or allocations.
    counts: list[int] = []


class Capture(msgspec.Struct, array_like=True):
    frames: list[str] = []
    tracks: list[Track] = []

    def rows(self) -> Iterator[tuple[Stack, int, int]]:
        """Each stack with its weight and count."""
        for track in self.tracks:
            for stack, weight, count in zip(track.stacks, track.weights, track.counts, strict=True):
                yield tuple(self.frames[index] for index in stack), weight, count


def capture_of(name: str, rows: Iterable[tuple[Iterable[str], int, int]]) -> Capture:
    indices: dict[str, int] = {}
    track = Track(name)
    for stack, weight, count in rows:
        track.stacks.append([indices.setdefault(frame, len(indices)) for frame in stack])
        track.weights.append(weight)
        track.counts.append(count)
    return Capture(list(indices), [track] if track.stacks else [])


def merge(captures: Iterable[Capture]) -> dict[Stack, tuple[int, int]]:
    """The total weight and count of each distinct stack."""
    totals: dict[Stack, tuple[int, int]] = {}
    for capture in captures:
        for stack, weight, count in capture.rows():
            weight_so_far, count_so_far = totals.get(stack, (0, 0))
            totals[stack] = (weight_so_far + weight, count_so_far + count)
    return totals


def frame_label(name: str, file: str | None, line: int | None) -> str:
    return printable(f"{name} ({file}:{max(line or 0, 0)})" if file else name)


def split_label(label: str) -> tuple[str, str, int]:
    """A frame's name, file and line."""
    match = _LABEL.fullmatch(label)
    return (match[1], match[2], int(match[3])) if match else (label, "", 0)


def printable(text: str) -> str:
    """Names come from the profiled program, and must stay text in XML and on a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
