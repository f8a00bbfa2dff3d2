"""Forking one program. The whole path is recorded, so that a fork can itself be played or forked.

It is a recording proxy with one step before the relay. A live call is therefore forwarded and journalled
like any other, and only the calls that no model answered are written here.
"""

import dataclasses
from collections.abc import Callable
from datetime import UTC, datetime

from aiohttp import hdrs, web
from msgspec.structs import replace

from tapeduck.config import Config
from tapeduck.exec.editing import ForkEdit, refusal_in
from tapeduck.exec.environment import Routes
from tapeduck.exec.hosting import Stage
from tapeduck.exec.playing import PlaybackLog
from tapeduck.exec.program import Exit
from tapeduck.exec.recording import code_version, record, tag_headers
from tapeduck.proxy.errors import ProxyError
from tapeduck.proxy.headers import CALL_ID, RECORD_HEADER
from tapeduck.proxy.outbound import Rewrite
from tapeduck.proxy.playback import answers
from tapeduck.proxy.playback.fork import ForkingPlayer, ForkPoint, Origin
from tapeduck.proxy.playback.player import MAX_REQUEST_BYTES, MISS_STATUS, write
from tapeduck.proxy.playback.recordings import Recordings
from tapeduck.proxy.playback.server import playback_handler
from tapeduck.proxy.relay import Relay, Withheld
from tapeduck.proxy.routing import Router
from tapeduck.proxy.server import Handler
from tapeduck.proxy.websocket import is_handshake
from tapeduck.replay.draft import Draft, Skip
from tapeduck.store.decoder import Decoder
from tapeduck.store.journal.writer import Journal
from tapeduck.store.records import PLAYED, Call, Exchange
from tapeduck.wire.compression import decompress, is_encoded
from tapeduck.wire.endpoints import WEBSOCKET
from tapeduck.wire.headers import header
from tapeduck.wire.jsontext import to_column
from tapeduck.wire.metadata import lower_tier
from tapeduck.wire.registry import recognise
from tapeduck.wiring import archive_for

PLAYED_NOTE = "played from a recording, for a fork"
_NOTES = {"played": PLAYED_NOTE, "edited": "the reply was edited, for a fork"}
_USAGE = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")
_MENDABLE = (400, 422)
"""The statuses with which a model refuses a request that replay's fixes may mend."""


@dataclasses.dataclass(frozen=True)
class ForkedRun:
    ended: Exit
    number: int | None
    """Of the call at which it forked. None if the program never got there."""
    adjustments: list[str]


def fork(
    stage: Stage,
    routes: Routes,
    router: Router,
    recordings: Recordings,
    point: ForkPoint,
    edit: ForkEdit,
    tags: dict[str, str],
    log: PlaybackLog,
) -> ForkedRun:
    """`router` is from `prepare`."""
    adjustments: dict[str, None] = {}
    with archive_for(routes.config).journal("proxy") as journal:
        recorder = _UnsentCalls(routes.config, journal, router, tags)
        if point.number is not None:
            recorder.forked(point.number)
        player = ForkingPlayer(recordings, log, point, recorder)
        stage.tunnels.may_go_live = player.has_reached_the_point

        def step(relay: Relay) -> Handler:
            player.go_live = _LiveCalls(relay, edit, adjustments).send
            return playback_handler(stage.listener, player)

        ended = record(stage, routes, router, step)
    return ForkedRun(ended, player.number if player.has_forked else None, list(adjustments))


class _LiveCalls:
    """Edits each call, and hands it to the relay. Its response streams, unless it must be converted."""

    def __init__(self, relay: Relay, edit: ForkEdit, adjustments: dict[str, None]) -> None:
        self._relay, self._edit, self._adjustments = relay, edit, adjustments
        self._decoder = Decoder()

    async def send(self, request: web.BaseRequest, body: bytes, sent: Call) -> web.StreamResponse:
        if is_handshake(request) and self._edit != ForkEdit() and recognise(WEBSOCKET, sent.path).is_decoded:
            raise ProxyError(MISS_STATUS, "playback_failed", "the calls on a WebSocket cannot be edited")
        if not self._edit.applies_to(sent):
            return await self._relay.handle(request, Rewrite(request.raw_path, body))
        encoding = request.headers.get(hdrs.CONTENT_ENCODING)
        if encoding and is_encoded(encoding):
            [body] = decompress([body], encoding, MAX_REQUEST_BYTES)
        try:
            # What was read for matching has its credentials masked, and the upstream needs them.
            return await self._send_edited(request, replace(sent, request=body), self._edit)
        except Skip as reason:
            raise ProxyError(MISS_STATUS, "playback_failed", f"the call cannot be edited: {reason}") from None

    async def _send_edited(self, request: web.BaseRequest, sent: Call, edit: ForkEdit) -> web.StreamResponse:
        draft = edit.draft(sent)
        self._adjustments.update(dict.fromkeys(draft.adjustments))
        is_converted = draft.protocol is not sent.protocol or answers.form_asked(sent) != _form_of(
            draft, edit, sent
        )
        rewrite = _rewrite(request, edit, draft, lambda status: is_converted or status in _MENDABLE)
        response = await self._relay.handle(request, rewrite)
        if response.status < 300 and len(edit.refusals) > len(self._edit.refusals):
            self._edit = edit  # these fixes led to an answer, so later calls start with them
        if not isinstance(response, Withheld):
            return response
        call = self._read(rewrite, response)
        if edit.model and response.status in _MENDABLE:
            mended = dataclasses.replace(edit, refusals=(*edit.refusals, (call.call_id, refusal_in(call))))
            if mended.draft(sent).body != draft.body:
                return await self._send_edited(request, sent, mended)
        if not is_converted:
            return response
        return await write(request, answers.recorded(call, sent), call.call_id, pace=False)

    def _read(self, rewrite: Rewrite, response: Withheld) -> Call:
        assert isinstance(response.body, bytes)
        exchange = Exchange(
            call_id=response.headers[CALL_ID],
            started_at=datetime.now(UTC),
            path=rewrite.raw_path.partition("?")[0],
            request=rewrite.body,
            status=response.status,
            response_headers=tuple(response.headers.items()),
            chunks=(response.body,),
        )
        return self._decoder.decode(exchange)


def _form_of(draft: Draft, edit: ForkEdit, sent: Call) -> str:
    path, query = edit.address(draft, sent.query or "")
    params = to_column({"stream": draft.body.get("stream")})
    return answers.form_asked(replace(sent, path=path, query=query, params=params))


def _rewrite(
    request: web.BaseRequest, edit: ForkEdit, draft: Draft, withholds: Callable[[int], bool]
) -> Rewrite:
    path, query = edit.address(draft, request.raw_path.partition("?")[2])
    own_headers = (("Content-Type", "application/json"), *draft.protocol.required_headers)
    return Rewrite(
        f"{path}?{query}" if query else path,
        draft.encoded,
        is_edited=True,
        labels=edit.headers(),
        own_headers=None if edit.upstream is None else own_headers,
        withholds=withholds,
    )


class _UnsentCalls:
    """Archives the played and edited calls as the proxy would, under the config's tiers.

    Their tags say where the run forked, so they wait in memory until that is known.
    """

    def __init__(self, config: Config, journal: Journal, router: Router, tags: dict[str, str]) -> None:
        self._journal, self._router, self._tags = journal, router, tags
        self._decoder = Decoder(archive_for(config).pricing)
        self._version = code_version(config)
        self._window = None if config.app.window is None else to_column(config.app.window)
        self._waiting: list[tuple[Exchange, Origin]] | None = []

    def forked(self, number: int) -> None:
        self._router.labels = tag_headers(self._tags | {"fork_at": str(number)})
        waiting, self._waiting = self._waiting or [], None
        for exchange, origin in waiting:
            self.keep(exchange, origin)

    def keep(self, exchange: Exchange, origin: Origin) -> None:
        if self._waiting is not None:
            self._waiting.append((exchange, origin))
            return
        headers = exchange.request_headers
        tier = lower_tier(self._router.tier(exchange.path), header(headers, RECORD_HEADER.lower()))
        if tier == "off":
            return
        labelled = replace(
            exchange,
            request_headers=headers + self._router.labels,
            code_version=self._version,
            window_config=self._window,
            tier=tier,
        )
        self._journal.add_call(_unbilled(self._decoder.decode(labelled), _NOTES[origin]))


def _unbilled(call: Call, note: str) -> Call:
    """No model answered it, so it must add to no sum of cost, tokens or latency."""
    unknown = dict.fromkeys((*_USAGE, "cost_source", "duration_ms", "first_token_ms"))
    return replace(call, source=PLAYED, cost_usd=0.0, notes=(*call.notes, note), **unknown)
