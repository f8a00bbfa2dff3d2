"""The demo itself: record the bot through the proxy, then run the real commands on what was recorded."""

import asyncio
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import click
import openai

from tapeduck.demo import customers, workspace
from tapeduck.demo.gateway import CANDIDATE_MODEL, RECORDED_MODEL, scripted_gateway
from tapeduck.proxy.addresses import listen, url_of
from tapeduck.proxy.routing import Router
from tapeduck.proxy.server import running_proxy
from tapeduck.proxy.settings import ProxySettings
from tapeduck.store.archive import Archive
from tapeduck.store.errors import TapeduckError
from tapeduck.store.folder import Folder
from tapeduck.store.ids import short_id

_QUERY = """SELECT code_version, count(*) AS calls, max(message_count) AS messages, sum(cost_usd) AS cost
  FROM calls GROUP BY ALL ORDER BY ALL"""
_WAITING = """SELECT run_id, if(standing = 'unread', '--accept', '--reject'), call_id FROM replay_results
  WHERE verdict != 'same' AND run_id = (SELECT max(run_id) FROM replay_runs) ORDER BY ALL"""


def tour(commands: click.Command, archive: str, upstream: str | None, models: Sequence[str]) -> None:
    """The first of `models` is recorded, and the others are replayed.

    The commands run in this process, for each would take longer to start than to do its work.
    """
    for name in [name for name in os.environ if name.startswith("TAPEDUCK_")]:
        del os.environ[name]
    os.environ |= {"TAPEDUCK_ARCHIVE": archive, "TAPEDUCK_CONFIG": str(workspace.prepare(archive))}

    def run(*arguments: str, may_fail: bool = False) -> None:
        click.secho(f"\n$ tapeduck {shlex.join(arguments)}", fg="cyan")
        stopped = f"The demo stopped, for `tapeduck {arguments[0]}`"
        try:
            commands.main(arguments, "tapeduck", standalone_mode=False)
        except TapeduckError as error:
            raise TapeduckError(f"{stopped} failed. {error}") from None
        except SystemExit as ended:
            if ended.code not in (0, int(may_fail)):
                raise TapeduckError(f"{stopped} ended with status {ended.code}.") from None

    is_scripted = upstream is None
    with ExitStack() as stack:
        if upstream is None:
            click.echo("This gateway is scripted: no real model answers, and nothing leaves this machine.")
            click.echo("The SDK, the proxy, the archive and every result below are real.")
            upstream, models = stack.enter_context(scripted_gateway()), (RECORDED_MODEL, CANDIDATE_MODEL)
            os.environ.pop("OPENAI_API_KEY", None)
            os.environ["no_proxy"] = "*"
        _heading(f"1. Record: five releases of a support bot talk to {models[0]}")
        asyncio.run(_record(Folder.at(archive), upstream, models[0], os.environ.get("OPENAI_API_KEY")))
        run("calls", "--code-version", "1.0")
        _heading("2. Query")
        run("sql", _QUERY)
        _heading("3. Find history bugs: each later release has one")
        run("check", may_fail=True)
        run("why", customers.FORGETFUL_CONVERSATION, customers.FORGOTTEN_FACT)
        _heading("4. Replay, and see what would change")
        candidates = [word for model in models[1:] or models for word in ("--model", model)]
        run("replay", *candidates, "--since", "1d", "--show", "4")
        if is_scripted:  # only there is it known which replies a person would accept
            _heading("5. Keep a suite, review it once, and check every change against it")
            _keep_a_suite(run, archive)
    _suggest(archive)


def _keep_a_suite(run: Callable[..., None], archive: str) -> None:
    suite = str(Path(archive, workspace.SUITE))
    replay = "replay", "--suite", suite, "--model", CANDIDATE_MODEL
    run("suite", "add", suite, "--conversation", "late-helmet")
    run(*replay, "--show", "0", may_fail=True)
    waiting = Archive(archive).query(_WAITING).rows
    run_id = short_id(waiting[0][0])
    marks = [word for _, flag, call_id in waiting for word in (flag, short_id(call_id))]
    run("review", run_id, *marks)
    run("suite", "approve", suite, run_id)
    run(*replay, "--show", "2", may_fail=True)


async def _record(folder: Folder, upstream: str, model: str, key: str | None) -> None:
    settings, listener = ProxySettings(), listen("127.0.0.1", 0)
    base_url = f"{url_of(listener)}/v1"
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with (
        running_proxy(listener, folder, settings, Router(settings, upstream, {})),
        openai.AsyncOpenAI(base_url=base_url, api_key=key or "none", http_client=direct) as sdk,
    ):
        try:
            await customers.visit(sdk, model)
        except openai.APIError as error:
            raise TapeduckError(f"The bot's call to {upstream} failed: {error.message}") from None


def _suggest(archive: str) -> None:
    _heading("Try next")
    suggestions = [
        ("ui",),
        ("show", "two-tabs"),
        ("calls", "refund"),
        ("sql", "SELECT kind, code_version, detail FROM findings"),
    ]
    program = (
        "tapeduck"
        if shutil.which("tapeduck")
        else os.path.relpath(Path(sys.executable).with_name("tapeduck"))
    )
    for arguments in suggestions:
        click.echo(f"  {program} {shlex.join([*arguments, '--archive', archive])}")
    click.echo(f"Or record your own app:\n  {program} serve --upstream https://api.openai.com/v1")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)
