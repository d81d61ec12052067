"""Keeps docs/run-format.md true. `python -m tests.trace.test_format_doc` rewrites its tables."""

import re
from pathlib import Path

from makespan import open_run
from makespan.analysis.sql import query_tables
from makespan.trace.store import Manifest
from makespan.trace.writer import write_run
from tests.trace.made_up import task

PAGE = Path(__file__).parents[2] / "docs" / "run-format.md"
LAST_WRITTEN_LINE = "`makespan sql --tables` prints the same.\n"


def with_declared_tables(page):
    lines = []
    for table in query_tables():
        lines += ["", f"### {table.name}", "", table.doc, "", "| Column | Type | Meaning |", "|---|---|---|"]
        lines += [f"| `{column.name}` | `{column.type}` | {column.doc} |" for column in table.columns]
    return page.partition(LAST_WRITTEN_LINE)[0] + LAST_WRITTEN_LINE + "\n".join(lines) + "\n"


def test_the_page_has_the_declared_tables_and_manifest():
    page = PAGE.read_text()
    assert page == with_declared_tables(page), "run: python -m tests.trace.test_format_doc"
    manifest_section = page.partition("## The manifest")[2].partition("\n## ")[0]
    assert [name for name in Manifest.__struct_fields__ if f"`{name}`" not in manifest_section] == []


def test_stored_tables_are_as_declared_and_documented():
    run = open_run(write_run(task("a", 0, 1)))
    for table in run.tables.values():
        stored = run.rows(
            "DESCRIBE FROM read_parquet(?)", [str(run.folder / "tables" / f"{table.name}.parquet")]
        )
        assert [row["column_name"] for row in stored] == [column.name for column in table.columns]
        assert table.doc and all(column.doc for column in table.columns), table.name


def test_the_example_runs(capsys):
    write_run(task("a", 0, 1), program="job.py")
    [example] = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out == "finished job.py\n[('f', 1)]\n"


if __name__ == "__main__":
    PAGE.write_text(with_declared_tables(PAGE.read_text()))
