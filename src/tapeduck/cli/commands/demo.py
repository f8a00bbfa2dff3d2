import click

from tapeduck.store.errors import UsageError


@click.command("demo")
@click.option("--upstream", metavar="URL", help="Use a real gateway. The key comes from OPENAI_API_KEY.")
@click.option(
    "--model", "models", metavar="MODEL", multiple=True, help="Its model. Name a second one to replay on."
)
@click.option("--archive", metavar="DIR", help="A folder for the demo alone.  [default: ./tapeduck-demo]")
@click.option("--config", metavar="FILE", expose_value=False, help="Ignored: the demo has its own settings.")
def command(upstream: str | None, models: tuple[str, ...], archive: str | None) -> None:
    """Run the whole loop on a small bot, with no key."""
    from tapeduck.demo.tour import tour
    from tapeduck.demo.workspace import DEFAULT_FOLDER
    from tapeduck.wire.endpoints import check_url

    if bool(upstream) != bool(models):
        raise UsageError("To run the demo on a real model, give both --upstream URL and --model MODEL.")
    try:
        upstream = upstream and check_url(upstream)
    except ValueError as error:
        raise UsageError(f"--upstream: {error}.") from None
    tour(click.get_current_context().find_root().command, archive or DEFAULT_FOLDER, upstream, models)
