"""Puts stages in order, and lets Polars' optimiser push columns and filters across their boundaries."""

import contextlib
import functools
from collections import Counter, defaultdict
from typing import Any

import polars as pl

from makespan.query import dsl, expressions
from makespan.query.stages import PIECE_COLUMN, Edge, Source, Stage

_Reading = tuple[list[str] | None, list[pl.Expr]]


def finish_stages(last: Stage, optimizations: Any) -> list[Stage]:
    """All stages, each after those that it reads."""
    stages: list[Stage] = []

    def visit(stage: Stage) -> None:
        origins = (node.body["origin"] for node in dsl.walk(stage.plan) if node.kind == "Leaf")
        stage.inputs = list(dict.fromkeys(origins))
        for edge in stage.edges:
            if edge.producer.index < 0:
                visit(edge.producer)
            edge.producer.readers.append(edge)
        stage.index = len(stages)
        stages.append(stage)

    visit(last)
    readings: defaultdict[Stage, list[_Reading]] = defaultdict(list)
    for stage in reversed(stages):
        if stage is not last:
            _narrow(stage, readings[stage])
        if stage.edges:
            _probe(stage, optimizations, readings)
    return stages


def _probe(stage: Stage, optimizations: Any, readings: defaultdict[Stage, list[_Reading]]) -> None:
    """Optimise a stage on empty inputs, which are told what it reads."""

    noted: defaultdict[Source | Edge, list[_Reading]] = defaultdict(list)

    def note(origin: Source | Edge, columns: list[str] | None, filters: list[pl.Expr]) -> pl.LazyFrame:
        noted[origin].append((columns, filters))
        return pl.LazyFrame(schema=origin.schema)

    with contextlib.ExitStack() as stack:
        leaves = {
            origin: stack.enter_context(dsl.input_leaf(origin.schema, functools.partial(note, origin)))
            for origin in stage.inputs
        }
        plan = dsl.substitute(stage.plan, lambda leaf: leaves[leaf.body["origin"]])
        dsl.build(plan).explain(optimizations=optimizations, engine="streaming")
    uses = Counter(child.body.get("origin") for node in dsl.walk(stage.plan) for child in node.inputs)
    for edge in stage.edges:
        # A use that the optimiser did not report may read anything.
        unreported = len(noted[edge]) < uses[edge]
        readings[edge.producer] += [(None, [])] if unreported else noted[edge] or [(None, [])]


def _narrow(stage: Stage, readings: list[_Reading]) -> None:
    """Readers still apply their filters, so leaving one out here is always safe."""
    filters = (
        [item for item in readings[0][1] if _is_row_wise(item, stage.schema)] if len(readings) == 1 else []
    )
    names = stage.schema.names()
    read = {name for columns, _ in readings for name in (names if columns is None else columns)}
    # A count of rows needs some column to travel.
    kept = [name for name in names if name in read] or names[:1]
    if stage.pieces:
        kept.append(PIECE_COLUMN)

    def narrow(frame: pl.LazyFrame) -> pl.LazyFrame:
        columns = [dsl.to_expression({"Column": name}) for name in kept]
        return (frame.filter(filters) if filters else frame).select(columns)

    stage.plan = dsl.extend(narrow, stage.plan)


def _is_row_wise(predicate: pl.Expr, schema: pl.Schema) -> bool:
    try:
        expressions.require_row_wise(dsl.from_expression(predicate), schema)
    except (expressions.Unsafe, pl.exceptions.PolarsError):
        return False
    return True
