"""`makespan runs`."""

import click


@click.command()
@click.option("-n", "--last", type=click.IntRange(min=1), help="Only this many of the newest.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(last: int | None, as_json: bool) -> None:
    """List the recorded runs, newest first."""
    import json
    import shlex
    import time

    from makespan.analysis.text import scheduling, seconds, shorten, table
    from makespan.trace.store import list_runs, runs_folder

    runs = [stored.to_json() for stored in list_runs()[:last]]
    if as_json:
        click.echo(json.dumps(runs, indent=2))
    elif not runs:
        click.echo(f"There are no runs in {runs_folder()} yet. Record one with: makespan run SCRIPT")
    else:
        rows = [
            (
                run["id"],
                time.strftime("%Y-%m-%d %H:%M", time.localtime(run["start_ns"] // 10**9)),
                run["state"] if run["state"] in ("finished", "running") else f"{run['state']} (incomplete)",
                scheduling(run),
                run["tasks"],
                seconds(run["makespan_s"]),
                shorten(f"{run['program']} {shlex.join(run['argv'][1:])}", 60),
            )
            for run in runs
        ]
        header = ("id", "started", "state", "scheduling", "tasks", "makespan", "program")
        click.echo("\n".join(table(header, rows, "<<<<>><")))
