"""`makespan ui`"""

import os
import sys

import click

from makespan.model.errors import UserError

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}


@click.command()
@click.argument("run", required=False)
@click.option("-a", "--address", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "-p", "--port", type=click.IntRange(0, 65535), default=8266, show_default=True, help="0 picks one."
)
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Also answer to this host name.")
@click.option("--server", metavar="HOST:PORT", help="A shared service to show. [default: MAKESPAN_SERVER]")
@click.option(
    "--enable-profiling",
    is_flag=True,
    help="Report profiling as on while no running job decides. "
    "To profile a job, start it with `makespan run --enable-profiling`.",
)
def command(
    run: str | None,
    address: str,
    port: int,
    no_browser: bool,
    hosts: tuple[str, ...],
    server: str | None,
    enable_profiling: bool,
) -> None:
    """Open finished and live runs in a web page.

    Its token is MAKESPAN_TOKEN, or else a new one. Scripts send it as `Authorization: Bearer TOKEN`.
    """
    import asyncio
    import secrets
    import threading
    import webbrowser
    from urllib.parse import quote

    from makespan.client.connect import service_endpoint
    from makespan.trace.store import read_manifest, resolve_run
    from makespan.web.app import serve
    from makespan.web.context import Settings
    from makespan.web.safety import is_loopback

    chosen_token = os.environ.get("MAKESPAN_TOKEN", "").strip()
    if not (chosen_token.isascii() and chosen_token.isprintable()):
        raise UserError("MAKESPAN_TOKEN must be printable ASCII, since it travels in an HTTP header.")
    server = server or os.environ.get("MAKESPAN_SERVER")
    settings = Settings(
        token=chosen_token or secrets.token_urlsafe(24),
        address=address,
        allowed_hosts=frozenset(name.lower() for name in (address, *hosts) if name not in _ANY_ADDRESS),
        run=resolve_run(run) if run else None,
        service=service_endpoint(server) if server else None,
        enable_profiling=enable_profiling,
    )
    route = f"/runs/{quote(read_manifest(settings.run).id, safe='')}" if settings.run else "/"

    def announce(bound_port: int) -> None:
        host = _ANY_ADDRESS.get(address, address)
        link = f"http://{f'[{host}]' if ':' in host else host}:{bound_port}/#{route}"
        # A token of the user's own may guard a service too, so it stays out of logs and command lines.
        link += "" if chosen_token else f"?token={settings.token}"
        click.echo(link)
        asks = " The page asks for MAKESPAN_TOKEN." if chosen_token else ""
        click.echo(f"Open this link to see your runs.{asks} Ctrl-C stops the server.", err=True)
        if not is_loopback(address):
            click.echo(
                "makespan: warning: this is plain HTTP. Prefer an SSH tunnel or a TLS proxy.", err=True
            )
        # With no screen, `webbrowser` would take over the terminal with a text browser.
        has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(os.environ)
        if has_screen and not no_browser:
            threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()

    # A replay is pure Python, and must not keep the windows of a timeline waiting for the GIL.
    sys.setswitchinterval(0.0005)
    asyncio.run(serve(settings, port, announce))
    if threading.active_count() > 1:
        sys.stderr.flush()
        os._exit(0)  # DuckDB aborts if the interpreter ends under a running query
