"""`exec` as it records, and what it says once the program has ended.

The program waits for these imports, so all that only playback needs is in exec_playback.py.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tapeduck.cli.options import Site
from tapeduck.cli.views.recorded_run import recorded_lines
from tapeduck.config import Config
from tapeduck.exec.environment import Routes, find_routes
from tapeduck.exec.hosting import Stage
from tapeduck.exec.program import Exit
from tapeduck.exec.recording import TAG, for_one_program, new_tag, prepare, record
from tapeduck.exec.second_process import SecondProcess
from tapeduck.exec.watching import can_watch
from tapeduck.proxy.tunnels import Tunnels
from tapeduck.store.errors import TapeduckError
from tapeduck.terminal import count_of, printable

if TYPE_CHECKING:
    from aiohttp import web

    from tapeduck.proxy.relay import Relay
    from tapeduck.proxy.server import Handler

NO_CALL = "It must take its base URL from a variable such as OPENAI_BASE_URL, or be run with --intercept."
_NOT_KEPT = "Each was refused by the proxy, could not be written, or was set not to be recorded."
_HOSTS_SHOWN = 5


@dataclass(frozen=True)
class Job:
    site: Site
    config: Config
    stage: Stage
    second: SecondProcess
    flags: dict[str, Any]

    def record(self) -> Exit:
        tag, routes = new_tag(), self._routes()
        requests = 0

        def counting(relay: "Relay") -> "Handler":
            async def handle(request: "web.BaseRequest") -> "web.StreamResponse":
                nonlocal requests
                requests += 1
                return await relay.handle(request)

            return handle

        ended = record(self.stage, routes, prepare(routes.config, {TAG: tag}, self.second), counting)
        lines = self._archive_calls(tag)
        if requests and not lines:
            lines = [f"no call was recorded, though {count_of(requests, 'request')} came. {_NOT_KEPT}"]
        self._sum_up(lines)
        return leave(ended)

    def _routes(self) -> Routes:
        has_flag = self.flags["upstream"] is not None
        return find_routes(for_one_program(self.config), os.environ, has_flag=has_flag)

    def _archive_calls(self, tag: str) -> list[str]:
        """Returns the lines that sum them up."""
        return self.second.submit(partial(recorded_lines, self.site, self.config, (TAG, tag)))()

    def _sum_up(self, lines: list[str]) -> None:
        if not lines:
            lines = [f"no call was recorded. {NO_CALL}", *filter(None, [unseen_line(self.stage.tunnels)])]
        for line in (*lines, *_unrecorded_lines(self.stage.tunnels)):
            say(line)


def _unrecorded_lines(tunnels: Tunnels) -> Iterator[str]:
    if hosts := tunnels.hosts_that_were("unrecorded"):
        yield f"NOT recorded: the program's calls to {', '.join(hosts)}. Add --intercept to record them."
    if hosts := tunnels.hosts_that_were("distrusted"):
        yield f"calls to {', '.join(hosts)} failed, as the program did not accept tapeduck's certificate."


def unseen_line(tunnels: Tunnels) -> str | None:
    """Where a model may have answered without tapeduck's knowing."""
    if not can_watch(tunnels.proxies):
        return "the program has a SOCKS proxy, so its other connections were not seen."
    if not (hosts := tunnels.hosts_that_were("other")):
        return None
    shown = ", ".join(hosts[:_HOSTS_SHOWN])
    if len(hosts) > _HOSTS_SHOWN:
        shown += f" and {len(hosts) - _HOSTS_SHOWN:,} more"
    return f"the program also connected to {shown}. If a model is among them, add it to exec.hosts."


def leave(ended: Exit, failure: TapeduckError | None = None) -> Exit:
    """A program that failed keeps its own status."""
    if ended.left_processes:
        say("ended the processes that the program left running.")
    if failure is not None:
        if ended.code == 0:
            raise failure
        click.echo(printable(str(failure)), err=True)
    return ended


def say(text: str) -> None:
    click.echo(printable(f"tapeduck: {text}"), err=True)
