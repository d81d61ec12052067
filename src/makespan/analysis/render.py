"""A report as text for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from makespan.analysis.measures import Row
from makespan.analysis.paths import CAUSES
from makespan.analysis.queries import format_queries
from makespan.analysis.summary import headline_rows, title
from makespan.analysis.text import percent, printable, seconds, shorten, size, table
from makespan.model.reasons import WAIT_REASONS

_WIDTH = 100
_BARS = "▁▂▃▄▅▆▇█"


def render_report(report: Row) -> str:
    sections = [[title(report), *table((), headline_rows(report), "<<", "  ")]]
    if report["tasks"]:
        parts = (_findings, _errors, _path, _parallelism, _waiting, _functions, _actors, _nodes, _tasks)
        sections += [list(part(report)) for part in parts]
    sections.append([printable(line) for line in format_queries(report["queries"])])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _section(
    heading: str, header: Sequence[str], rows: Sequence[Sequence[object]], align: str, total: int = 0
) -> Iterator[str]:
    if rows:
        yield heading + (f" ({len(rows):,} of {total:,}; --top shows more)" if total > len(rows) else "")
        yield from table(header, rows, align, "  ")


def _brief_id(text: str | None) -> str | None:
    return text and shorten(text, 24)


def _findings(report: Row) -> Iterator[str]:
    yield "Findings" if report["findings"] else "Findings: none"
    for number, finding in enumerate(report["findings"], 1):
        yield printable(f"  {number}. {finding['title']}: up to {seconds(finding['seconds'])}")
        where = f"See {seconds(finding['start_s'])} to {seconds(finding['finish_s'])}"
        where += "".join(f", {key} {finding[key]}" for key in ("task", "actor") if finding[key]) + "."
        for text in (f"{finding['evidence']} {where}", f"What to do: {finding['advice']}"):
            yield from textwrap.wrap(
                printable(text),
                _WIDTH,
                initial_indent=" " * 5,
                subsequent_indent=" " * 5,
                break_on_hyphens=False,
            )


def _errors(report: Row) -> Iterator[str]:
    rows = [
        (shorten(row["function"]), row["tasks"], row["error"] and shorten(row["error"], 120))
        for row in report["errors"]
    ]
    yield from _section("Failed tasks", ("function", "tasks", "error"), rows, "<><")


def _path(report: Row) -> Iterator[str]:
    path = report["path"]
    causes = [
        (CAUSES[cause], seconds(spent_s), percent(spent_s / report["makespan_s"]))
        for cause, spent_s in sorted(path["by_cause"].items(), key=lambda item: -item[1])
        if spent_s
    ]
    yield from _section(f"Where the {seconds(report['makespan_s'])} went", (), causes, "<>>")
    steps = []
    for step in path["steps"]:
        cause, spent_s = max(step["by_cause"].items(), key=lambda item: item[1])
        reason = f" ({step['wait_reason']})" if cause == "scheduler" and step["wait_reason"] else ""
        steps.append(
            (
                seconds(step["start_s"]),
                seconds(step["finish_s"] - step["start_s"]),
                shorten(step["function"] or ("(thread)" if "background" in step["by_cause"] else "(driver)")),
                _brief_id(step["task"]),
                f"{seconds(spent_s)} {CAUSES[cause]}{reason}",
            )
        )
    if steps:
        yield ""
    header = ("from", "for", "function", "task", "mostly")
    yield from _section("The critical path as it ran", header, steps, ">><<<", report["row_counts"]["steps"])


def _parallelism(report: Row) -> Iterator[str]:
    timeline = report["timeline"]
    rows = []
    for label, key in (("running", "actual"), ("waiting", "waiting"), ("potential", "potential")):
        if peak := max(timeline[key], default=0):
            bars = (_BARS[round(value / peak * 7)] if value >= 0.005 else " " for value in timeline[key])
            rows.append((label, f"|{''.join(bars)}|", f"peak {peak:,.1f}"))
    yield from _section(f"Tasks over time, {seconds(timeline['bucket_s'])} a column", (), rows, "<<<")


def _waiting(report: Row) -> Iterator[str]:
    rows = []
    for cause, total_s in sorted(report["waiting_s"].items(), key=lambda item: -item[1]):
        if total_s:
            rows.append((CAUSES[cause], seconds(total_s), ""))
        if cause == "scheduler":
            for reason, reason_s in report["scheduler_waiting_s"].items():
                rows.append((f"  {reason}", seconds(reason_s), WAIT_REASONS.get(reason, "")))
    yield from _section("Time not running, summed over tasks", (), rows, "<><")


def _functions(report: Row) -> Iterator[str]:
    times = ("work_s", "median_s", "max_s", "mean_wait_s", "cpu_time_s", "path_s")
    rows = [
        (
            shorten(row["function"], 36),
            row["tasks"],
            *(seconds(row[key]) for key in times),
            size(row["peak_memory_bytes"]),
            size(row["output_bytes"]),
        )
        for row in report["functions"]
    ]
    header = (
        "function",
        "tasks",
        "work",
        "median",
        "max",
        "mean wait",
        "CPU time",
        "on path",
        "memory",
        "output",
    )
    yield from _section("Functions", header, rows, "<>>>>>>>>>", report["row_counts"]["functions"])


def _actors(report: Row) -> Iterator[str]:
    rows = [
        (
            row["class_name"] and shorten(row["class_name"], 36),
            _brief_id(row["actor"]),
            row["calls"],
            seconds(row["work_s"]),
            seconds(row["mean_mailbox_s"]),
            percent(row["utilisation"]),
            row["restarts"],
        )
        for row in report["actors"]
    ]
    header = ("class", "actor", "calls", "work", "mean mailbox", "busy", "restarts")
    yield from _section("Actors", header, rows, "<<>>>>>", report["row_counts"]["actors"])


def _nodes(report: Row) -> Iterator[str]:
    rows = [
        (
            _brief_id(row["node"]),
            row["host"],
            None if row["cpus"] is None else f"{row['cpus']:g}",
            row["tasks"],
            seconds(row["work_s"]),
            percent(row["utilisation"]),
            "left" if row["left"] else "",
        )
        for row in report["nodes"]
    ]
    header = ("node", "host", "CPUs", "tasks", "work", "busy", "")
    yield from _section("Nodes", header, rows, "<<>>>><", report["row_counts"]["nodes"])


def _tasks(report: Row) -> Iterator[str]:
    times = ("start_s", "wait_s", "run_s", "slack_s")
    rows = [
        (_brief_id(row["task"]), shorten(row["function"], 36), *(seconds(row[key]) for key in times))
        for row in report["longest_tasks"]
    ]
    header = ("task", "function", "start", "waited", "ran", "slack")
    yield from _section("Longest tasks", header, rows, "<<>>>>", report["tasks"])
