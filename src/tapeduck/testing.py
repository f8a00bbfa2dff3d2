"""Playback for tests: a server in a thread of its own, so sync and async code can both call it."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from operator import attrgetter
from typing import Any, Literal, Self
from urllib.request import getproxies

from msgspec.structs import replace
from rapidfuzz.distance import Prefix

from tapeduck.config import Config
from tapeduck.diagnose.findings import Finding
from tapeduck.diagnose.offline import check_calls
from tapeduck.exec.editing import fork_edits
from tapeduck.exec.environment import find_routes, live_variables, played_variables, without_keys
from tapeduck.exec.watching import bypass_variables, proxy_variables
from tapeduck.proxy.addresses import listen, url_of
from tapeduck.proxy.hosts import ModelHosts
from tapeduck.proxy.playback.answers import InjectedFault, Scripted
from tapeduck.proxy.playback.gates import Barrier
from tapeduck.proxy.playback.live import going_live
from tapeduck.proxy.playback.player import Listener, Player
from tapeduck.proxy.playback.recordings import Miss, Recordings
from tapeduck.proxy.playback.server import running_playback
from tapeduck.proxy.playback.turns import TurnRecordings, UserTurn
from tapeduck.proxy.routing import Router
from tapeduck.proxy.tunnels import Tunnels
from tapeduck.remembering import find_side_calls, follow_fact, user_turns
from tapeduck.serve.match_rules import MatchRules
from tapeduck.store.decoder import Decoder
from tapeduck.store.errors import UsageError
from tapeduck.store.records import Call, Exchange
from tapeduck.terminal import printable
from tapeduck.transfer.reading import read_calls
from tapeduck.wire.endpoints import check_url
from tapeduck.wire.jsontext import loads

PLACEHOLDER_KEY = "tapeduck-playback"


class _Notes(Listener):
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.played_from: dict[str, Call] = {}
        self.misses: list[Miss] = []
        self.new: list[Call] = []
        self.errors: list[Exception] = []

    def answered(self, exchange: Exchange, source: str) -> None:
        self.exchanges.append(exchange)

    def played(self, sent: Call, recording: Call) -> None:
        self.played_from[sent.call_id] = recording

    def missed(self, miss: Miss) -> None:
        self.misses.append(miss)

    def recorded(self, call: Call) -> None:
        self.new.append(call)

    def failed(self, error: Exception) -> None:
        self.errors.append(error)


class Playback:
    """An OpenAI-compatible server on loopback, for the length of a `with` block.

    It plays a fixture file, or some calls. A miss raises AssertionError when the block ends, even if
    the app swallowed its error. Only with an `upstream` does a miss go live, and into `recorded`.
    """

    def __init__(
        self,
        fixture: str | os.PathLike[str] | Iterable[Call] = (),
        *,
        match: Literal["request", "turn"] = "request",
        ignore: str | Iterable[str] = (),
        mask: str | Iterable[str] = (),
        reuse: bool = False,
        pace: bool = False,
        upstream: str | None = None,
        config: Config | None = None,
    ) -> None:
        if match not in ("request", "turn"):
            raise UsageError(f'match is "request" or "turn", not {match!r}.')
        self._config = config or Config()
        rules = MatchRules(tuple(_several(ignore)), tuple(_several(mask)))
        if isinstance(fixture, str | os.PathLike):
            self.recordings, rules = read_calls(fixture), rules.with_those_of(fixture)
        else:
            self.recordings = list(fixture)
        self.api_key = (upstream and os.environ.get("OPENAI_API_KEY")) or PLACEHOLDER_KEY
        """OPENAI_API_KEY while recording, and else a placeholder."""
        self.anthropic_api_key = (upstream and os.environ.get("ANTHROPIC_API_KEY")) or PLACEHOLDER_KEY
        self._routes = None
        if upstream:
            self._routes = find_routes(Config(upstream=check_url(upstream)), os.environ, has_flag=True)
        self._notes = _Notes()
        recordings: Recordings
        if match == "turn":
            side_calls = find_side_calls(self.recordings, self._config.check)
            recordings = TurnRecordings(self.recordings, rules.matcher(), side_calls, reuse=reuse)
        else:
            edits = fork_edits(self.recordings)
            recordings = Recordings(self.recordings, rules.matcher(), reuse=reuse, edits=edits)
        self._player = Player(recordings, self._notes, pace=pace)
        self._player.script = self._next_reply
        self._replies: deque[Scripted] = deque()
        self._responder: Callable[[Any], Scripted | None] | None = None
        self._tunnels: Tunnels | None = None
        self._url: Future[str] = Future()
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="tapeduck-playback", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._url.result()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        self._stop.set_result(None)
        self._thread.join()
        if kind is None:
            self.assert_no_misses()

    @property
    def base_url(self) -> str:
        if not self._url.done():
            raise RuntimeError("a Playback serves only inside a `with` block")
        return f"{self._url.result()}/v1"

    @property
    def anthropic_base_url(self) -> str:
        """Anthropic's SDK adds the /v1 itself."""
        return self.base_url.removesuffix("/v1")

    @property
    def calls(self) -> list[Call]:
        """The calls that have been answered, in the order in which the app sent them."""
        decoder = Decoder()
        return [decoder.decode(one) for one in sorted(self._notes.exchanges, key=attrgetter("started_at"))]

    @property
    def requests(self) -> list[Any]:
        """The JSON body of each of `calls`, or its bytes if it has none."""
        return [_body(call) for call in self.calls]

    @property
    def misses(self) -> list[Miss]:
        """A test that expects a miss clears this list."""
        return self._notes.misses

    @property
    def unused(self) -> list[Call]:
        return [recording.call for recording in self._player.recordings.playable if not recording.uses]

    @property
    def recorded(self) -> list[Call]:
        """The calls that went to the upstream."""
        return list(self._notes.new)

    @property
    def user_messages(self) -> list[str]:
        """What the user said in the recordings, in order."""
        return [UserTurn.of(call).question or "" for call in user_turns(self.recordings, self._config.check)]

    def environment(self) -> dict[str, str]:
        """The variables that lead an app here. Unless it records, they also close the ways to a model."""
        root = self.anthropic_base_url
        variables = played_variables(os.environ, root, self.recordings)
        if self._routes is not None:
            return variables | live_variables(os.environ, root, self._routes) | bypass_variables(os.environ)
        assert self._tunnels is not None
        self._tunnels.hosts = ModelHosts(self._config.exec.hosts, self.recordings)
        variables |= without_keys(os.environ, self._config) | proxy_variables(os.environ, self._tunnels)
        return variables | {"OPENAI_API_KEY": self.api_key, "ANTHROPIC_API_KEY": self.anthropic_api_key}

    def script(self, *replies: Scripted) -> None:
        """Answers the next calls with these, whatever they ask: texts, messages, responses or recordings."""
        for reply in replies:
            if not isinstance(reply, str | dict | Call):
                raise TypeError(f"a scripted reply is a str, a dict or a Call, not {type(reply).__name__}")
        self._replies += replies

    def answer_with(self, responder: Callable[[Any], Scripted | None]) -> None:
        """Answers from a function of the request's JSON. Where it returns None, the recordings answer."""
        self._responder = responder

    def hold(self, count: int) -> Barrier:
        """Holds the answers to the next `count` calls until the test releases them."""
        barrier = Barrier(count)
        self._player.gates.append(barrier)
        return barrier

    def fail_next(self, status: int = 429, *, times: int = 1, retry_after: float = 0.001) -> None:
        """The SDK tries a 429 or 5xx three times, so `times=3` is what reaches an app's own handler."""
        if not 400 <= status < 600:
            raise ValueError(f"{status} is not an error status")
        self._player.next_faults += [InjectedFault(status, retry_after=retry_after)] * times

    def cut_next(self, after: int | None = None) -> None:
        """Drops the connection of the next call after this many events, or half way."""
        self._player.next_faults.append(InjectedFault(events=after))

    def assert_no_misses(self) -> None:
        """Raises once for each miss, each refused call, and each error of an `answer_with` function."""
        __tracebackhide__ = True
        misses, errors = self._notes.misses[:], self._notes.errors[:]
        del self._notes.misses[: len(misses)], self._notes.errors[: len(errors)]
        texts = [*map(str, misses), *(f"Playback failed: {error!r}" for error in errors)]
        if self._tunnels is not None:
            refused = self._tunnels.hosts_that_were("refused")
            self._tunnels.seen.clear()
            texts += [
                f"Playback refused a call to {host}. Give that client playback.base_url." for host in refused
            ]
        if texts:
            raise AssertionError(printable("\n\n".join(texts))) from next(iter(errors), None)

    def findings(self) -> list[Finding]:
        """What the history checks find in `calls`, with the config's windows and other settings."""
        return check_calls(self._as_if_live(), self._config.check)

    def assert_no_findings(self, *, allow: str | Iterable[str] = ()) -> None:
        """No error or warning, but of the kinds in `allow`. It also fails if there was no call to check."""
        __tracebackhide__ = True
        places = {call.call_id: place for place, call in enumerate(self.calls)}
        if not places:
            raise AssertionError("The app made no call, so there is no history to check.")
        allowed = set(_several(allow))
        found = [one for one in self.findings() if one.severity != "info" and one.kind not in allowed]
        if found:
            lines = (f"calls[{places[one.call_id]}] {one.kind}: {one.detail}" for one in found)
            raise AssertionError(printable("\n".join(lines)))

    def assert_remembers(self, text: str) -> None:
        """The text is in each later request of the main thread. It also fails if there was none."""
        __tracebackhide__ = True
        calls, played_from = self._as_if_live(), self._notes.played_from
        # The recording knows more of a call's job than a history does that the app may have broken.
        recorded_aside = find_side_calls(self.recordings, self._config.check)
        side_calls = find_side_calls(calls, self._config.check) - played_from.keys()
        side_calls |= {sent for sent, recording in played_from.items() if recording.call_id in recorded_aside}
        recall = follow_fact(text, calls, side_calls, played_from)
        if recall.problem:
            raise AssertionError(printable(recall.problem))

    def assert_all_turns_played(self) -> None:
        """The app asked the model about each of `user_messages`."""
        __tracebackhide__ = True
        unused = {call.call_id for call in self.unused}
        for call in user_turns(self.recordings, self._config.check):
            if call.call_id in unused:
                raise AssertionError(printable(f"The app made no call for {UserTurn.of(call).question!r}."))

    def assert_identical(self, first: Call | int, second: Call | int) -> None:
        """Two requests have the same bytes. A number is a place in `calls`."""
        __tracebackhide__ = True
        one, other = ((self.calls[c] if isinstance(c, int) else c).request for c in (first, second))
        if one is None or other is None:
            raise AssertionError("A call in the metadata tier has no request to compare.")
        if one != other:
            at = Prefix.similarity(one, other)
            around = slice(max(0, at - 60), at + 100)
            raise AssertionError(f"The requests part at byte {at}:\n  {one[around]!r}\n  {other[around]!r}")

    def _as_if_live(self) -> list[Call]:
        """With the upstream that each would have gone to, for which the config may declare a window."""
        upstreams = {sent: recording.upstream for sent, recording in self._notes.played_from.items()}
        return [
            replace(call, upstream=upstreams.get(call.call_id) or self._config.upstream)
            for call in self.calls
        ]

    def _next_reply(self, sent: Call) -> Scripted | None:
        if self._replies:
            return self._replies.popleft()
        return self._responder(_body(sent)) if self._responder else None

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except Exception as error:
            if self._url.done():
                raise
            self._url.set_exception(error)

    async def _serve(self) -> None:
        async with AsyncExitStack() as running:
            listener = running.enter_context(listen("127.0.0.1", 0))
            if self._routes is not None:
                config = self._routes.config
                live = going_live(config.proxy, Router(config.proxy, config.upstream, config.upstreams))
                self._player.live = await running.enter_async_context(live)
            else:
                forward = running.enter_context(listen("127.0.0.1", 0))
                self._tunnels = Tunnels(
                    forward, listener.getsockname(), ModelHosts(), getproxies(), may_go_live=lambda: False
                )
            await running.enter_async_context(running_playback(listener, self._player, tunnels=self._tunnels))
            self._url.set_result(url_of(listener))
            await asyncio.wrap_future(self._stop)


def _several(values: str | Iterable[str]) -> Iterable[str]:
    return [values] if isinstance(values, str) else values


def _body(call: Call) -> Any:
    try:
        return loads(call.request or b"")
    except ValueError:
        return call.request
