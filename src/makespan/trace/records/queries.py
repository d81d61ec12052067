"""Records of Polars and cudf-polars queries: the plan, and what each node did on each rank."""

from typing import Annotated, Literal

from makespan.trace.records.base import Record, doc
from makespan.trace.records.tasks import ProcessId

QueryId = Annotated[str, doc("The query's id")]
PlanNodeId = Annotated[str, doc("The plan node's id, unique within the query")]
Rank = Annotated[int, doc("The rank that did this; 0 in a single process")]


class Query(Record):
    """One execution of a query. An imported one may have a row for each rank."""

    table = "queries"
    query: QueryId
    process: ProcessId
    engine: Annotated[str, doc("local, ray, dask, spmd or cudf-polars")]
    start_ns: Annotated[int | None, doc("When it began")] = None
    finish_ns: Annotated[int | None, doc("When it ended")] = None
    name: Annotated[str | None, doc("The file and line that ran it")] = None
    task: Annotated[str | None, doc("The task that ran it; null in the driver")] = None
    span: Annotated[str | None, doc("Its span")] = None
    result_rows: Annotated[int | None, doc("Rows of its result")] = None
    error: Annotated[str | None, doc("The exception's type and message")] = None
    note: Annotated[str | None, doc("Why it ran in one process, or has no counters")] = None
    overhead_ns: Annotated[int | None, doc("Duration spent on tracing it")] = None


class QueryNode(Record):
    """A node of a query's logical plan, or a boundary between stages."""

    table = "query_nodes"
    query: QueryId
    node: PlanNodeId
    type: Annotated[str, doc("Such as Scan, Join, Stage or Shuffle")]
    children: Annotated[tuple[str, ...], doc("The nodes that feed it")] = ()
    stage: Annotated[int | None, doc("The stage that it is part of")] = None
    properties: Annotated[dict[str, str], doc("Its keys, predicates and the like")] = {}
    schema: Annotated[dict[str, str], doc("Its columns' types, where known")] = {}
    gathered: Annotated[str | None, doc("Why all rows had to come to one rank here")] = None


class QueryActor(Record):
    """What one logical node did on one rank."""

    table = "query_actors"
    query: QueryId
    node: PlanNodeId
    process: ProcessId
    rank: Rank = 0
    task: Annotated[str | None, doc("The task that did it")] = None
    start_ns: Annotated[int | None, doc("When it began")] = None
    finish_ns: Annotated[int | None, doc("When it ended")] = None
    sampled: Annotated[bool, doc("Whether start and finish come from sampling")] = False
    busy_ns: Annotated[int | None, doc("Duration of its work, summed over threads")] = None
    rows_in: Annotated[int | None, doc("Rows that it took")] = None
    rows_out: Annotated[int | None, doc("Rows that it gave")] = None
    chunks: Annotated[int | None, doc("Chunks that it gave")] = None
    bytes_out: Annotated[int | None, doc("Size of what it gave")] = None
    bytes_estimated: Annotated[bool, doc("Whether bytes_out is rows times the types' widths")] = False
    io_bytes: Annotated[int | None, doc("Bytes read from or written to storage")] = None
    io_ns: Annotated[int | None, doc("Duration with such I/O under way")] = None
    sent_bytes: Annotated[int | None, doc("Bytes sent to other ranks")] = None
    received_bytes: Annotated[int | None, doc("Bytes received from other ranks")] = None
    duplicated: Annotated[bool, doc("Whether every rank has the same rows")] = False
    decision: Annotated[str | None, doc("The strategy that was chosen")] = None


class QueryEvaluation(Record):
    """One physical operator's work, or one evaluation at a stage's boundary."""

    table = "query_evaluations"
    query: QueryId
    node: Annotated[str | None, doc("The logical node that it serves")]
    process: ProcessId
    type: Annotated[str, doc("The operator")]
    rank: Rank = 0
    start_ns: Annotated[int | None, doc("When it began")] = None
    finish_ns: Annotated[int | None, doc("When it ended")] = None
    timing: Annotated[Literal["exact", "sampled"] | None, doc("How start and finish were found")] = None
    busy_ns: Annotated[int | None, doc("Duration of its work, summed over threads")] = None
    overhead_ns: Annotated[int | None, doc("Duration spent on tracing it")] = None
    rows_in: Annotated[int | None, doc("Rows that it took")] = None
    rows_out: Annotated[int | None, doc("Rows that it gave")] = None
    frames_in: Annotated[tuple[tuple[int, ...], ...] | None, doc("Rows, columns, bytes of each input")] = None
    frames_out: Annotated[tuple[tuple[int, ...], ...] | None, doc("The same for each output")] = None
    memory: Annotated[dict[str, int], doc("host_*, rmm_* and nvml_* readings, as named in logs")] = {}
