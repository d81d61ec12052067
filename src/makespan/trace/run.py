"""Opens a run, whether it is sealed, still being recorded, or was killed."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import duckdb
from numpy.typing import NDArray

from makespan.model.errors import UserError
from makespan.trace.database import Database, JournalReader, connect
from makespan.trace.derive import derive
from makespan.trace.schema import Table, quote_name
from makespan.trace.sealing import measure, read_parquet, seal
from makespan.trace.store import TABLES_FOLDER, State, StoredRun, describe_run, resolve_run
from makespan.trace.tables import run_tables

__all__ = ["Run", "open_run", "seal"]

Parameters = Sequence[Any] | Mapping[str, Any] | None


class Run:
    """A run's tables in DuckDB. Opening a run never writes to its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tables = run_tables()
        self.sealed = False
        self.db: Database = connect()
        self._journal: JournalReader | None = None
        self._refreshing = threading.Lock()
        self._version = 0
        self._stored = describe_run(folder)
        self.manifest = self._stored.manifest
        self.state: State = self._stored.state
        self.task_count = 0
        # The ends of the makespan: the first submission and the last finish.
        self.start_ns = self.finish_ns = self.manifest.start_ns
        self._load(self._stored, first=True)

    @property
    def live(self) -> bool:
        return self.state == "running"

    @property
    def incomplete(self) -> bool:
        return self.state != "finished"

    def refresh(self) -> bool:
        """Catch up with a live run, and say whether anything changed."""
        with self._refreshing:
            return self.live and self._load(describe_run(self.folder), first=False)

    def sql(self, query: str, parameters: Parameters = None) -> duckdb.DuckDBPyRelation:
        """A DuckDB relation, with `fetchall()`, `df()`, `pl()` and the rest."""
        return self.db.sql(query, params=parameters)

    def rows(self, query: str, parameters: Parameters = None) -> list[dict[str, Any]]:
        with self.db.cursor() as cursor:
            names = [column[0] for column in cursor.execute(query, parameters).description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def row(self, query: str, parameters: Parameters = None) -> dict[str, Any]:
        """The only row of a query, such as an aggregate."""
        [row] = self.rows(query, parameters)
        return row

    def arrays(self, query: str, parameters: Parameters = None) -> dict[str, NDArray[Any]]:
        """By column. One that holds a null is a masked array."""
        with self.db.cursor() as cursor:
            columns: dict[str, Any] = cursor.execute(query, parameters).fetchnumpy()
            return columns

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Run {self.manifest.id}: {self.task_count} tasks, {self.state}, in {self.folder}>"

    def _load(self, stored: StoredRun, *, first: bool) -> bool:
        tables_folder = self.folder / TABLES_FOLDER
        changed = first or stored != self._stored
        try:
            if not tables_folder.is_dir():
                self._journal = self._journal or JournalReader(self.db.cursor(), self.folder)
                changed |= self._journal.read()
            # Asked again, since sealing may have removed the journal while it was read.
            sealed = tables_folder.is_dir()
            if not (changed or sealed):
                return False
            stored = describe_run(self.folder) if sealed else stored
            with self.db.cursor() as cursor:
                queries = self._read_sealed(cursor) if sealed else self._derive(cursor, stored)
                cursor.begin()  # other threads see the old tables or the new, never a mix
                for name, query in queries.items():
                    cursor.execute(f"CREATE OR REPLACE VIEW main.{quote_name(name)} AS {query}")
                cursor.commit()
                cursor.execute(f"DROP SCHEMA IF EXISTS version_{self._version} CASCADE")
                self._version += 1
                if sealed and self._journal is not None:
                    self._journal = None
                    cursor.execute("DROP SCHEMA journal CASCADE")
                self.task_count, start_ns, finish_ns = measure(cursor, stored.state)
        except OSError as error:
            raise UserError(f"cannot read {error.filename or self.folder}: {error.strerror}.") from error
        self._stored, self.manifest, self.state, self.sealed = stored, stored.manifest, stored.state, sealed
        if start_ns is not None and finish_ns is not None:
            self.start_ns, self.finish_ns = start_ns, finish_ns
        return True

    def _derive(self, cursor: Database, stored: StoredRun) -> dict[str, str]:
        def publish(name: str, query: str) -> None:
            cursor.execute(f"CREATE OR REPLACE TABLE {schema}.{quote_name(name)} AS {query}")

        assert self._journal is not None
        schema = f"version_{self._version + 1}"
        cursor.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}; SET schema = '{schema}'")
        live = stored.state == "running"
        until_ns = time.time_ns() if live else stored.manifest.end_ns
        derive(cursor, self._journal, publish, live=live, until_ns=until_ns)
        cursor.execute("SET schema = 'main'")
        return {name: f"FROM {schema}.{quote_name(name)}" for name in self.tables}

    def _read_sealed(self, cursor: Database) -> dict[str, str]:
        queries = {}
        for table in self.tables.values():
            path = self.folder / TABLES_FOLDER / f"{table.name}.parquet"
            try:
                queries[table.name] = _stored_rows(cursor, table, path)
            except duckdb.Error as error:
                cause = str(error).partition("\n")[0]
                raise UserError(f"{path} is missing or damaged ({cause}). Copy the run again.") from error
        return queries


def _stored_rows(cursor: Database, table: Table, path: Path) -> str:
    """A table or column that is newer than the run reads as empty or null."""
    source, present = "(SELECT 1 LIMIT 0)", set()
    if table.name in ("tasks", "attempts", "deps", "spans") or path.exists():
        source = read_parquet(path)
        present = set(cursor.sql(f"FROM {source}").columns)
    columns = (
        quote_name(column.name)
        if column.name in present
        else f"NULL::{column.type} AS {quote_name(column.name)}"
        for column in table.columns
    )
    return f"SELECT {', '.join(columns)} FROM {source}"


def open_run(path: str | os.PathLike[str] | None = None) -> Run:
    """Open a run by its folder or id, or by default the latest."""
    return Run(resolve_run(path))
