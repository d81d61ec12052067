"""Writes a trace through structlog, with the scopes and field names of cudf-polars."""

import time
from typing import Any

import structlog

from makespan.query.measure import Trace
from makespan.query.options import TraceSettings
from makespan.trace.records.queries import Query, QueryActor, QueryEvaluation


def log_trace(query: Query, trace: Trace, settings: TraceSettings, only_rank: int | None) -> None:
    # Logs are on the monotonic clock, as those of cudf-polars are.
    offset_ns = time.monotonic_ns() - time.time_ns()
    logger = structlog.get_logger()
    types = {node.node: node.type for node in trace.nodes}

    def log(event: str, scope: str, record: QueryActor | QueryEvaluation, fields: dict[str, Any]) -> None:
        if only_rank in (None, record.rank):
            logger.info(
                event,
                scope=scope,
                rank=record.rank,
                start=record.start_ns and record.start_ns + offset_ns,
                stop=record.finish_ns and record.finish_ns + offset_ns,
                actor_ir_id=record.node and int(record.node),
                actor_ir_type=types.get(record.node or ""),
                busy_duration=record.busy_ns,
                row_count_input=record.rows_in,
                row_count=record.rows_out,
                **common,
                **fields,
            )

    common = {"cudf_polars_query_id": query.query, "makespan_engine": query.engine}
    outcome = {name: value for name in ("note", "error") if (value := getattr(query, name))}
    logger.info("Query Plan", scope="plan", rank=only_rank or 0, plan=_plan(trace), **common, **outcome)
    for evaluation in trace.evaluations:
        log("Execute IR", "evaluate_ir_node", evaluation, _evaluation_fields(evaluation, settings))
    for actor in trace.actors:
        log("Streaming Actor", "actor", actor, _actor_fields(actor))


def _plan(trace: Trace) -> dict[str, Any]:
    fed = {child for node in trace.nodes for child in node.children}
    ranks: dict[str, set[int]] = {node.node: set() for node in trace.nodes}
    for actor in trace.actors:
        ranks[actor.node].add(actor.rank)
    return {
        "roots": [node.node for node in trace.nodes if node.node not in fed],
        "nodes": {
            node.node: {
                "id": node.node,
                "children": list(node.children),
                "schema": node.schema or None,
                "properties": node.properties | ({"gathered": node.gathered} if node.gathered else {}),
                "type": node.type,
            }
            for node in trace.nodes
        },
        "partition_info": {name: {"count": len(own), "partitioned_on": []} for name, own in ranks.items()},
    }


def _actor_fields(actor: QueryActor) -> dict[str, Any]:
    optional = {
        "decision": actor.decision,
        "estimated_output_bytes" if actor.bytes_estimated else "output_bytes": actor.bytes_out,
        "io_bytes": actor.io_bytes,
        "io_duration": actor.io_ns,
        "sent_bytes": actor.sent_bytes,
        "received_bytes": actor.received_bytes,
    }
    timing = None if actor.start_ns is None else "sampled" if actor.sampled else "exact"
    always = {"chunk_count": actor.chunks, "duplicated": actor.duplicated, "timing": timing}
    return always | {name: value for name, value in optional.items() if value is not None}


def _evaluation_fields(evaluation: QueryEvaluation, settings: TraceSettings) -> dict[str, Any]:
    fields = {
        "type": evaluation.type,
        "timing": evaluation.timing,
        "overhead_duration": evaluation.overhead_ns,
    }
    sides = {"input": evaluation.frames_in, "output": evaluation.frames_out} if settings.frames else {}
    described: dict[str, Any] = dict(evaluation.memory)
    for phase, frames in sides.items():
        known = frames is not None
        shapes = [{"shape": (rows, columns), "size": size} for rows, columns, size in frames or ()]
        described[f"count_frames_{phase}"] = len(shapes) if known else None
        described[f"frames_{phase}"] = shapes if known else None
        described[f"total_bytes_{phase}"] = sum(frame[2] for frame in frames or ()) if known else None
    return fields | described
