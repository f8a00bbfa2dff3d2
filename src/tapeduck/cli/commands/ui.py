import os
import re

import click

from tapeduck.cli.commands.report import Number
from tapeduck.cli.options import Site, site_options
from tapeduck.store.errors import UsageError

_TOKEN_VARIABLE = "TAPEDUCK_UI_TOKEN"
_SHORTEST_TOKEN = 16
_MAKE_A_TOKEN = "`openssl rand -hex 16` makes one."


def _base_path(context: click.Context, option: click.Parameter, text: str) -> str:
    parts = [part for part in text.split("/") if part]
    if not all(re.fullmatch(r"[\w~-][\w.~-]*", part, re.ASCII) for part in parts):
        raise click.BadParameter("write a path such as /tapeduck, of letters, digits, dashes and dots.")
    return "".join(f"/{part}" for part in parts)


@click.command("ui")
@click.option("--host", default="127.0.0.1", show_default=True, help="Beyond loopback, a token is required.")
@click.option("--port", type=click.IntRange(0, 65535), default=8485, show_default=True, help="0 picks one.")
@click.option(
    "--token-env",
    metavar="NAME",
    help=f"The variable that holds the token which visitors must give.  [default: {_TOKEN_VARIABLE}]",
)
@click.option(
    "--sql-timeout",
    metavar="SECONDS",
    type=Number(0.1, 600),
    default=10,
    show_default=True,
    help="How long a query in the SQL console may run.",
)
@click.option(
    "--base-path",
    metavar="PATH",
    default="",
    callback=_base_path,
    help="Where a reverse proxy serves it, such as /tapeduck.",
)
@site_options
def command(
    site: Site, host: str, port: int, token_env: str | None, sql_timeout: float, base_path: str
) -> None:
    """Read conversations, findings and diffs in a browser.

    It shows new calls as they are recorded, writes only the marks of a review, and loads nothing from
    any other host.
    """
    import asyncio

    from tapeduck.cli.output import note
    from tapeduck.proxy.addresses import listen, url_of
    from tapeduck.proxy.routing import is_loopback
    from tapeduck.ui.server import build_app, serve
    from tapeduck.wiring import archive_for

    token = _read_token(token_env)
    if token is None and not is_loopback(host):
        raise UsageError(
            f"Other machines could read the archive on {host or 'every address'}, so a token is required. "
            f"Put one in {_TOKEN_VARIABLE}, or name another variable with --token-env. {_MAKE_A_TOKEN}"
        )
    archive = archive_for(site.config())
    listener = listen(host, port)
    asking = " (it asks for the token)" if token else ""
    greeting = f"Showing {archive.folder.root} at {url_of(listener)}{base_path}{asking}"
    asyncio.run(serve(build_app(archive, token, sql_timeout, base_path), listener, lambda: note(greeting)))


def _read_token(named: str | None) -> str | None:
    name = named or _TOKEN_VARIABLE
    token = os.environ.get(name, "").strip()
    if named and not token:
        raise UsageError(f"--token-env names {name}, but that variable is empty or not set.")
    if token and len(token) < _SHORTEST_TOKEN:
        raise UsageError(f"The token in {name} is shorter than {_SHORTEST_TOKEN} characters. {_MAKE_A_TOKEN}")
    return token or None
