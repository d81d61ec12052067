"""For a standing cluster: `dask scheduler --preload makespan.adapters.dask.preload --server HOST:PORT`."""

from typing import Any

import click

from makespan.adapters.dask.plugin import MakespanPlugin
from makespan.model.errors import UserError


@click.command()
@click.option("--server", required=True, metavar="HOST:PORT", help="The service that `makespan serve` runs.")
def dask_setup(scheduler: Any, server: str) -> None:
    try:
        scheduler.add_plugin(MakespanPlugin(server))
    except UserError as error:
        raise click.BadParameter(str(error), param_hint="--server") from error
