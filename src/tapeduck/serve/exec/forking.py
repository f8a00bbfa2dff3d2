"""Forking one program. The whole path is recorded, so that a fork can itself be played or forked."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec.structs import replace

from tapeduck.app import git_commit
from tapeduck.config import Config
from tapeduck.proxy.playback.fork import ForkingPlayer, ForkPoint, Origin
from tapeduck.proxy.playback.live import RECORD_HEADER, going_live, recording_all
from tapeduck.proxy.playback.recordings import Recordings
from tapeduck.proxy.playback.server import running_playback
from tapeduck.proxy.routing import Router
from tapeduck.replay.draft import Draft
from tapeduck.replay.edits import edit
from tapeduck.replay.options import Options
from tapeduck.replay.run.plan import PLAYED
from tapeduck.serve.exec.environment import Routes
from tapeduck.serve.exec.hosting import run_against
from tapeduck.serve.exec.playing import PlaybackLog
from tapeduck.serve.exec.program import Exit, Program
from tapeduck.serve.exec.recording import archiving, prepare, tag_headers
from tapeduck.store.archive import Archive
from tapeduck.store.ingest.decoder import Decoder
from tapeduck.store.journal.writer import Journal
from tapeduck.store.records import Call, Exchange
from tapeduck.wire.headers import header
from tapeduck.wire.jsontext import NotJSON, loads, to_column
from tapeduck.wire.metadata import lower_tier
from tapeduck.wiring import archive_for

_NOTES = {"played": "played from a recording, for a fork", "edited": "the reply was edited, for a fork"}
_USAGE = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")


class ForkedCall(NamedTuple):
    call: Call
    origin: Origin


def request_editor(model: str | None, system_prompt: str | None) -> Callable[[Call], bytes | None]:
    """For `ForkPoint.edit`. It changes only the turns of conversations, so embeddings keep their model."""
    options = Options(system_prompt=system_prompt, temperature="recorded")

    def edited(sent: Call) -> bytes | None:
        if not (sent.protocol.is_conversation and (model or system_prompt)):
            return None
        try:
            body = loads(sent.request or b"")
        except NotJSON:
            return None
        if not isinstance(body, dict):
            return None
        draft = edit(Draft(sent.endpoint, body), options, is_control=False)
        return (draft.with_fields(model=model) if model else draft).encoded

    return edited


def fork(
    routes: Routes,
    program: Program,
    recordings: Recordings,
    point: ForkPoint,
    tags: dict[str, str],
    log: PlaybackLog,
) -> tuple[Exit, list[ForkedCall]]:
    """Also returns the calls, in the order in which the program made them."""
    config = routes.config
    router, archive = prepare(config), archive_for(config)
    live_router = Router(recording_all(config.proxy), config.upstream, config.upstreams)
    with archive.journal("proxy") as journal:
        recorder = _ForkRecorder(config, archive, journal, router, tags)
        player = ForkingPlayer(recordings, log, point, recorder.keep)

        @asynccontextmanager
        async def server(listener: socket.socket) -> AsyncIterator[None]:
            async with (
                archiving(config),
                going_live(config.proxy, live_router, config.network) as player.live,
                running_playback(listener, player),
            ):
                yield
                await player.abandon_live_calls()

        ended = run_against(server, program, routes)
    return ended, sorted(recorder.calls, key=lambda one: one.call.call_id)


class _ForkRecorder:
    """Archives each call as the proxy would, under the config's tiers."""

    def __init__(
        self, config: Config, archive: Archive, journal: Journal, router: Router, tags: dict[str, str]
    ) -> None:
        self.calls: list[ForkedCall] = []
        self._journal, self._router, self._labels = journal, router, tag_headers(tags)
        self._decoder = Decoder(archive.pricing)
        app = config.app
        self._version = app.code_version or (git_commit(app.git_dir) if app.git_dir else None)
        self._window = None if app.window is None else to_column(app.window)

    def keep(self, exchange: Exchange, origin: Origin) -> None:
        headers = exchange.request_headers
        tier = lower_tier(self._router.tier(exchange.path), header(headers, RECORD_HEADER.lower()))
        call = self._decoder.decode(
            replace(
                exchange,
                request_headers=headers + self._labels,
                code_version=self._version,
                window_config=self._window,
                tier=tier,
            )
        )
        if origin != "live":
            call = _unbilled(call, _NOTES[origin])
        self.calls.append(ForkedCall(call, origin))
        if tier != "off":
            self._journal.add_call(call)


def _unbilled(call: Call, note: str) -> Call:
    """No model answered it, so it must add to no sum of cost, tokens or latency."""
    unknown = dict.fromkeys((*_USAGE, "cost_source", "duration_ms", "first_token_ms"))
    return replace(call, source=PLAYED, cost_usd=0.0, notes=(*call.notes, note), **unknown)
