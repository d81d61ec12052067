"""Runs one plan on Polars, and turns what its observer saw into records."""

import contextlib
import functools
import graphlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from makespan.query import hooks
from makespan.query.memory import read_memory, resident_bytes
from makespan.query.options import TraceSettings
from makespan.trace.records.queries import QueryActor, QueryEvaluation, QueryNode

INPUT_MARK = "__makespan_input_"
"""Begins the name of an empty column that tells, in an observed plan, which exchange a frame came from."""

# Sampling begins often, for short queries, and backs off.
_FIRST_SAMPLE_S = 0.002
_LONGEST_SAMPLE_S = 0.025
_MAX_PROPERTY_CHARACTERS = 300
_IDS_PER_STAGE = 100_000
_KEEP_ROWS = ("SimpleProjection", "HStack", "Cache")
_STRING_VIEW_BYTES = 16


def node_id(stage: int, position: int) -> str:
    """Digits only, as in cudf-polars. Position 0 is a stage's root."""
    return str((stage + 1) * _IDS_PER_STAGE + position)


def exchange_id(stage: int, position: int) -> str:
    return node_id(stage, _IDS_PER_STAGE - 1 - position)


@dataclass
class Trace:
    nodes: list[QueryNode] = field(default_factory=list)
    actors: list[QueryActor] = field(default_factory=list)
    evaluations: list[QueryEvaluation] = field(default_factory=list)


@dataclass(frozen=True)
class Place:
    """Whose work is being measured."""

    query: str
    process: str
    task: str | None
    stage: int = 0
    rank: int = 0


def describe_frames(frames: Sequence[pl.DataFrame]) -> tuple[tuple[int, ...], ...]:
    return tuple((*frame.shape, int(frame.estimated_size())) for frame in frames)


class Measurement:
    """Times are exact at the root, where we hand over to Polars. Inside, they can only be sampled."""

    def __init__(self, place: Place, settings: TraceSettings, *, watch_memory: bool = False) -> None:
        self.observation = hooks.Observation()
        self.peak_bytes = 0
        self.start_ns = self.finish_ns = 0
        self._place = place
        self._settings = settings
        self._watches_memory = watch_memory or settings.memory
        self._memory: dict[str, int] = {}
        self._progress: dict[int, int] = {}
        self._windows: dict[int, tuple[int, int]] = {}
        self._sampled_ns = 0
        self._overhead_ns = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before_ns = time.time_ns()
        if self._settings.memory:
            self._memory = read_memory("input")
        done = threading.Event()
        sampler = None
        self._sampled_ns = before_ns
        if self._settings.sample or self._watches_memory:
            sampler = threading.Thread(
                target=self._keep_sampling, args=(done,), name="makespan-query", daemon=True
            )
            sampler.start()
        self.start_ns = time.time_ns()
        try:
            yield
        finally:
            self.finish_ns = time.time_ns()
            if sampler is not None:
                done.set()
                sampler.join()
                self._sample()
            if self._settings.memory:
                self._memory |= read_memory("output") | {"host_peak_bytes_output": self.peak_bytes}
            self._overhead_ns += self.start_ns - before_ns + time.time_ns() - self.finish_ns

    def _keep_sampling(self, done: threading.Event) -> None:
        interval_s = _FIRST_SAMPLE_S
        while not done.wait(interval_s):
            self._sample()
            interval_s = min(interval_s * 1.5, _LONGEST_SAMPLE_S)
        self._overhead_ns += time.thread_time_ns()

    def _sample(self) -> None:
        if self._watches_memory:
            self.peak_bytes = max(self.peak_bytes, resident_bytes())
        if self._settings.sample:
            counters, now_ns = self.observation.counters(), time.time_ns()
            for key, counter in counters.items():
                if counter["total_polls"] > self._progress.get(key, 0):
                    self._progress[key] = counter["total_polls"]
                    self._windows[key] = (self._windows.get(key, (self._sampled_ns,))[0], now_ns)
            self._sampled_ns = now_ns

    def trace(
        self,
        outputs: Sequence[pl.DataFrame],
        inputs: Sequence[pl.DataFrame] = (),
        schemas: dict[int, Any] | None = None,
    ) -> Trace:
        """The root comes first in each list."""
        began_ns = time.time_ns()
        logical, physical = self.observation.plans()
        logical = _without_resolvers(logical) or [{"id": -1, "input_ids": [], "properties": {"type": "Sink"}}]
        counters = self.observation.counters()
        physical = [node for node in physical if node["id"] in counters]
        ids = {node["id"]: node_id(self._place.stage, position) for position, node in enumerate(logical)}
        trace = Trace([self._node(node, ids, (schemas or {}).get(node["id"], {})) for node in logical])
        actors = self._actors(logical, physical, counters, ids)
        for key, schema in (schemas or {}).items():
            if (rows := actors[key].rows_out) is not None and (width := _row_bytes(schema)) is not None:
                actors[key].bytes_out, actors[key].bytes_estimated = int(rows * width), True
        trace.actors = list(actors.values())
        root = trace.actors[0]
        root.start_ns, root.finish_ns, root.sampled = self.start_ns, self.finish_ns, False
        frames = describe_frames(outputs)
        if frames:
            root.rows_out, root.bytes_out = (
                sum(frame[0] for frame in frames),
                sum(frame[2] for frame in frames),
            )
            root.chunks = len(frames)
        whole = self._evaluation(root.node, trace.nodes[0].type, (self.start_ns, self.finish_ns))
        whole.timing, whole.rows_out, whole.memory = "exact", root.rows_out, self._memory
        if self._settings.frames:
            whole.frames_in, whole.frames_out = describe_frames(inputs), frames
        trace.evaluations.append(whole)
        for node in physical if self._settings.log or self._settings.sample else ():
            counter = counters[node["id"]]
            part = self._evaluation(
                ids.get(node["ir_node_id"]), node["properties"]["type"], self._window([node])
            )
            part.busy_ns, part.overhead_ns = counter["total_time_ns"], 0
            part.rows_in, part.rows_out = counter["rows_received"], counter["rows_sent"]
            trace.evaluations.append(part)
        whole.overhead_ns = self._overhead_ns + time.time_ns() - began_ns
        return trace

    def _node(self, node: dict[str, Any], ids: dict[int, str], schema: dict[str, Any]) -> QueryNode:
        properties, stage = node["properties"], self._place.stage
        kind, children = properties["type"], tuple(ids[child] for child in node["input_ids"])
        mark = properties["schema_names"][-1:] if kind == "DataFrameScan" else []
        if mark and mark[0].startswith(INPUT_MARK):
            kind, properties, children = (
                "Input",
                {},
                (exchange_id(stage, int(mark[0].removeprefix(INPUT_MARK))),),
            )
        described = {name: _text(value) for name, value in properties.items() if value and name != "type"}
        types = {name: str(dtype) for name, dtype in schema.items()}
        return QueryNode(self._place.query, ids[node["id"]], kind, children, stage, described, types)

    def _actors(
        self,
        logical: list[dict[str, Any]],
        physical: list[dict[str, Any]],
        counters: dict[int, dict[str, Any]],
        ids: dict[int, str],
    ) -> dict[int, QueryActor]:
        """Polars lowers a logical node to any number of physical ones, and may fuse it into another."""
        parts, readers = defaultdict(list), defaultdict(list)
        for node in physical:
            parts[node["ir_node_id"]].append(node)
            for child in node["input_ids"]:
                readers[child].append(node)
        place, actors = self._place, {}
        for key, name in ids.items():
            actor = actors[key] = QueryActor(place.query, name, place.process, place.rank, place.task)
            if own := [counters[node["id"]] for node in parts[key]]:
                actor.busy_ns = sum(counter["total_time_ns"] for counter in own)
                io_bytes = sum(
                    counter["io_total_bytes_received"] + counter["io_total_bytes_sent"] for counter in own
                )
                if io_bytes:
                    actor.io_bytes, actor.io_ns = (
                        io_bytes,
                        sum(counter["io_total_active_ns"] for counter in own),
                    )
            if window := self._window(parts[key]):
                actor.start_ns, actor.finish_ns, actor.sampled = *window, True
            if (output := _output_part(parts[key], readers)) is not None:
                actor.rows_out, actor.chunks = counters[output]["rows_sent"], counters[output]["morsels_sent"]
        for node in _inputs_first(logical):
            actor, given = actors[node["id"]], [actors[child].rows_out for child in node["input_ids"]]
            if given and None not in given:
                actor.rows_in = sum(rows or 0 for rows in given)
                kind = node["properties"]["type"]
                if actor.rows_out is None and (kind in _KEEP_ROWS or kind == "Sink"):
                    actor.rows_out = actor.rows_in
        return actors

    def _window(self, nodes: list[dict[str, Any]]) -> tuple[int, int] | None:
        windows = [self._windows[node["id"]] for node in nodes if node["id"] in self._windows]
        if not windows:
            return None
        start_ns, finish_ns = min(start for start, _ in windows), max(finish for _, finish in windows)
        return min(max(start_ns, self.start_ns), self.finish_ns), min(finish_ns, self.finish_ns)

    def _evaluation(self, node: str | None, kind: str, window: tuple[int, int] | None) -> QueryEvaluation:
        evaluation = QueryEvaluation(self._place.query, node, self._place.process, kind, self._place.rank)
        if window is not None:
            evaluation.start_ns, evaluation.finish_ns, evaluation.timing = *window, "sampled"
        return evaluation


def _without_resolvers(logical: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """They only stand for the plan that they resolved to."""
    resolved = {node["id"]: node["input_ids"] for node in logical if node["properties"].get("is_resolved")}

    def target(key: int) -> int:
        return target(*resolved[key]) if key in resolved else key

    return [
        node | {"input_ids": list(map(target, node["input_ids"]))}
        for node in logical
        if node["id"] not in resolved
    ]


def _output_part(parts: list[dict[str, Any]], readers: dict[int, list[dict[str, Any]]]) -> int | None:
    """The one physical node whose rows leave a logical node."""

    def copies(node: dict[str, Any]) -> bool:
        return node["properties"]["type"] == "Multiplexer"

    def leaves(node: dict[str, Any], owner: int) -> bool:
        return any(
            leaves(to, owner) if copies(to) else to["ir_node_id"] != owner for to in readers[node["id"]]
        )

    outputs = [node["id"] for node in parts if not copies(node) and leaves(node, node["ir_node_id"])]
    return outputs[0] if len(outputs) == 1 else None


def _inputs_first(logical: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_id = {node["id"]: node for node in logical}
    order = graphlib.TopologicalSorter({key: node["input_ids"] for key, node in by_id.items()})
    return [by_id[key] for key in order.static_order()]


def _text(value: Any) -> str:
    text = ", ".join(map(_text, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _MAX_PROPERTY_CHARACTERS else text[:_MAX_PROPERTY_CHARACTERS] + "…"


def _row_bytes(schema: dict[str, Any]) -> float | None:
    """A lower bound, since a long string keeps its text elsewhere."""
    if any(dtype.is_nested() or dtype == pl.Object for dtype in schema.values()):
        return None
    return sum(map(_value_bytes, schema.values()))


@functools.cache
def _value_bytes(dtype: pl.DataType) -> float:
    if dtype in (pl.String, pl.Binary):
        return _STRING_VIEW_BYTES
    rows = 64
    validity_bytes = 0 if dtype == pl.Null else rows / 8
    return (pl.Series(dtype=dtype).clear(rows).estimated_size() - validity_bytes) / rows
