"""Runs a query on the processes of `mpiexec`, each of which runs the same program."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import polars as pl

from makespan.model.errors import UserError, import_extra
from makespan.query import hooks
from makespan.query.options import StreamingOptions, TraceSettings
from makespan.query.ranked_engine import Plan, RankedEngine

Result = TypeVar("Result")
# May differ between processes for one query: ids, pickled functions, and serialised Series.
_UNSTABLE_FIELDS = frozenset(
    {
        "id",
        "df",
        "credential_provider",
        "AnonymousFunction",
        "OpaquePython",
        "apply",
        "resolver",
        "Series",
        "List",
    }
)


class SPMDEngine(RankedEngine):
    """Every rank collects the same queries in the same order, and every rank gets the whole result."""

    _label = "spmd"

    def __init__(self, options: StreamingOptions | None = None, *, comm: Any = None) -> None:
        """`comm` is an mpi4py communicator, by default the world."""
        communicator = import_extra("mpi4py.MPI", "mpi").COMM_WORLD if comm is None else comm
        if getattr(options, "nranks", None) not in (None, communicator.Get_size()):
            raise UserError("SPMDEngine has one rank for each MPI process. Choose that with `mpiexec -n`.")
        # A copy keeps our messages from the program's own, and pkl5 lifts the limit of 2 GiB on each.
        self._comm = import_extra("mpi4py.util.pkl5", "mpi").Intracomm(communicator.Dup())
        self.rank = self._own_rank = self._comm.Get_rank()
        super().__init__(options, self._comm.Get_size())

    def _together(self, work: Callable[[], Result]) -> Result:
        """If `work` fails on any rank it fails on all, so that none is left waiting."""
        failure: BaseException | None = None
        try:
            result = work()
        except (Exception, pl.exceptions.PanicException) as error:
            failure = error
        failures = [item for item in self._comm.allgather(failure and _portable(failure)) if item is not None]
        if failures:
            first = pickle.loads(failures[0])
            raise failure if failure is not None and type(failure) is type(first) else first
        return result

    def _plan(
        self, frame: pl.LazyFrame, optimizations: Any, query: str, tracing: TraceSettings | None
    ) -> Plan:
        if len(set(self._comm.allgather(_fingerprint(frame)))) > 1:
            raise UserError(
                "The ranks are collecting different queries or different in-memory data. "
                "Give every rank the whole query; SPMDEngine divides the work itself."
            )
        plan_here = super()._plan
        plan = self._together(
            lambda: plan_here(frame, optimizations, query, tracing) if self.rank == 0 else None
        )
        return self._comm.bcast(plan)

    def _collect_here(self, frame: pl.LazyFrame, optimizations: Any, note: str | None) -> pl.DataFrame:
        """On one rank only, since the query may write a file."""
        collect = super()._collect_here
        result = self._together(
            lambda: pickle.dumps(collect(frame, optimizations, note)) if self.rank == 0 else None
        )
        return pickle.loads(self._comm.bcast(result))

    def _run(self, plan: Plan) -> tuple[list[bytes], list[Any]]:
        from makespan.query.tasks import run_task

        held: dict[Any, bytes] = {}
        reports = []
        last_stages = {key: task.stage for stage in plan.stages for task in stage for key in task.needs}
        for index, stage in enumerate(plan.stages):
            outgoing = [{key: held[key] for key in task.needs if key[1] == self.rank} for task in stage]
            outgoing += [{}] * (self.nranks - len(stage))
            arrived = {key: piece for part in self._comm.alltoall(outgoing) for key, piece in part.items()}
            held = {key: piece for key, piece in held.items() if last_stages.get(key, -1) > index}
            del outgoing

            def run_own(stage: list[Any] = stage, arrived: dict[Any, bytes] = arrived) -> dict[Any, bytes]:
                if self.rank >= len(stage):
                    return {}
                task = stage[self.rank]
                *pieces, report = run_task(task, *(arrived[key] for key in task.needs))
                reports.append(report)
                return dict(zip(task.gives, pieces, strict=True))

            held |= self._together(run_own)
        # Every rank keeps every report, so statistics need no collective and outlive MPI.
        gathered = self._comm.allgather((list(held.values()), reports))
        return [piece for own, _ in gathered for piece in own], [
            report for _, own in gathered for report in own
        ]


def _portable(error: BaseException) -> bytes:
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return pickled


def _fingerprint(frame: pl.LazyFrame) -> str | None:
    """Ignores order, which Polars leaves open for rows and for the entries of a mapping."""
    from makespan.query import dsl, expressions

    try:
        values: Counter[str] = Counter()
        for node in dsl.walk(dsl.parse(frame)):
            values.update(map(repr, _plain_values(node.body)))
            if node.data is not None:
                rows = hooks.collect(dsl.build(node))
                for column in rows:
                    if (dtype := expressions.hashable_as(column.dtype)) is not None:
                        values[f"{column.name} {rows.height} {column.cast(dtype).hash(0).sum()}"] += 1
    except Exception:  # planning will fail too, and say why
        return None
    return hashlib.sha256(repr(sorted(values.items())).encode(errors="replace")).hexdigest()


def _plain_values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield name
            if name not in _UNSTABLE_FIELDS:
                yield from _plain_values(item)
    elif isinstance(value, list):
        for item in value:
            yield from _plain_values(item)
    else:
        yield value
