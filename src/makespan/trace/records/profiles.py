"""Records of profiles: those taken on request, and the samples of a whole job."""

from typing import Annotated, Literal

from makespan.trace.records.base import Record, doc
from makespan.trace.records.tasks import ProcessId


class Profile(Record):
    """A stack trace, CPU profile or memory profile taken on request, timed on the session's clock."""

    table = "profiles"
    profile: Annotated[str, doc("The profile's id, unique within the run")]
    kind: Annotated[Literal["stack", "cpu", "memory"], doc("What was taken")]
    format: Annotated[str, doc("The format of its file")]
    target: Annotated[str, doc("What was profiled, in words")]
    start_ns: Annotated[int, doc("When it was asked for")]
    finish_ns: Annotated[int, doc("When its last part arrived")]
    file: Annotated[str, doc("Its file's name in the run's `profiles` folder")]
    processes: Annotated[tuple[str, ...], doc("The processes that it shows")] = ()
    task: Annotated[str | None, doc("The task that was its target, if one was")] = None
    notes: Annotated[tuple[str, ...], doc("What its reader should know, such as a target that exited")] = ()


class ProfileSample(Record):
    """What one call stack used under `makespan run --profile`. Rows add up; times are sampled estimates."""

    table = "profile_samples"
    process: ProcessId
    stack: Annotated[tuple[str, ...], doc("Frames as `name (file:line)`, outermost first")]
    function: Annotated[str | None, doc("The task's function; null outside tasks")] = None
    task: Annotated[str | None, doc("The task; null if the row cannot be charged to just one")] = None
    cpu_ns: Annotated[int | None, doc("Duration of CPU time")] = None
    wall_ns: Annotated[int | None, doc("Duration of elapsed time, waiting included; tasks only")] = None
    peak_bytes: Annotated[int | None, doc("Bytes that it held when its task's memory peaked")] = None
    kept_bytes: Annotated[int | None, doc("Bytes that it still held when its task ended")] = None
    allocations: Annotated[int | None, doc("How many allocations those bytes were")] = None
