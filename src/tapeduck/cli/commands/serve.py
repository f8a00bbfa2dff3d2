import click

from tapeduck.cli.options import Site, site_options


@click.command("serve")
@click.option("--upstream", metavar="URL", help="The gateway's base URL, such as https://api.openai.com/v1.")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=int, help="The port to listen on; 0 picks a free one.  [default: 8484]")
@click.option("--workers", type=int, metavar="N", help="How many proxy processes to run.  [default: 1]")
@click.option(
    "--log", type=click.Choice(["text", "json", "off"]), help="The line for each call.  [default: text]"
)
@site_options
def command(site: Site, upstream: str | None, **proxy: str | int | None) -> None:
    """Run the recording proxy.

    /v1/REST goes to URL/REST, any other path to URL/PATH, and /u/NAME/... to a named upstream.
    """
    config = site.config({"upstream": upstream} | {f"proxy.{name}": value for name, value in proxy.items()})

    from tapeduck.serve.parent import serve

    serve(config)
