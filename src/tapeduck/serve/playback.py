"""The playback server as a command runs it: until a signal, with a line for each call."""

import asyncio
import os
import signal
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from tapeduck.config import Config
from tapeduck.proxy.addresses import listen, url_of
from tapeduck.proxy.playback.live import going_live
from tapeduck.proxy.playback.player import Listener, Player
from tapeduck.proxy.playback.recordings import Miss
from tapeduck.proxy.playback.server import running_playback
from tapeduck.proxy.routing import Router
from tapeduck.proxy.server import refuse_loop
from tapeduck.store.errors import Inconclusive, TapeduckError, UsageError
from tapeduck.store.folder import open_private
from tapeduck.store.records import Call, Exchange
from tapeduck.terminal import count_of, printable
from tapeduck.transfer.exporter import check_target
from tapeduck.transfer.fixture import to_line


class Transcript(Listener):
    """Tells of each call on stderr, and adds those that went live to the fixture `target`."""

    def __init__(self, target: Path | None) -> None:
        self.target = target
        self.answers = self.failures = 0
        if target is not None:
            _check_appendable(target)

    def answered(self, exchange: Exchange, source: str) -> None:
        self.answers += 1
        _say(f"{exchange.method} {exchange.path} {exchange.status or 'dropped'}: {source}")

    def missed(self, miss: Miss) -> None:
        self.failures += 1
        _say(str(miss))

    def failed(self, error: Exception) -> None:
        self.failures += 1
        _say(f"Error: {error}")

    def recorded(self, call: Call) -> None:
        assert self.target is not None
        self.target.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(open_private(self.target, os.O_RDWR | os.O_APPEND), "a+b") as file:
            size = file.seek(0, os.SEEK_END)
            is_open_line = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if is_open_line else b"") + to_line(call))


def play(config: Config, player: Player, transcript: Transcript) -> None:
    asyncio.run(_serve(config, player, transcript))
    unused = sum(not recording.uses for recording in player.recordings.playable)
    _say(f"Calls answered: {transcript.answers:,}. Recordings not used: {unused:,}.")
    if transcript.failures:
        raise TapeduckError(f"{transcript.failures:,} of the calls could not be played; see above.")
    if not transcript.answers:
        raise Inconclusive("No call came, so nothing was tested. Does the app use this base URL?")


async def _serve(config: Config, player: Player, transcript: Transcript) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as running:
        listener = running.enter_context(listen(config.proxy.host, config.proxy.port))
        if transcript.target is not None:
            router = Router(config.proxy, config.upstream, config.upstreams)
            refuse_loop(listener, router)
            player.live = await running.enter_async_context(going_live(config.proxy, router, config.network))
        await running.enter_async_context(running_playback(listener, player, config.proxy.allowed_hosts))
        recordings = count_of(len(player.recordings.playable), "recording")
        _say(f"Playing {recordings}. Point your app at {url_of(listener)}/v1")
        await stop.wait()


def _check_appendable(path: Path) -> None:
    check_target(path)
    if path.exists():
        with path.open("r+b") as file:
            start = file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip()
        if start[:1] not in (b"", b"{") or b"\0" in start:
            raise UsageError(
                f"Calls can only be added to a plain JSON Lines file in UTF-8, which {path} is not."
            )


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
