"""The four ways of `exec`, and what each says to the user once the program has ended."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from tapeduck.cli.commands.playback import report_unplayable
from tapeduck.cli.options import Site
from tapeduck.cli.output import note
from tapeduck.cli.views.fork import fork_lines
from tapeduck.cli.views.recorded_run import recorded_lines
from tapeduck.config import Config
from tapeduck.proxy.playback.calibration import LenientRecordings, calibrate, is_in_body
from tapeduck.proxy.playback.fork import ForkPoint
from tapeduck.proxy.playback.matching import Matcher
from tapeduck.proxy.playback.recordings import Recordings, difference_lines, why_unplayable
from tapeduck.replay.diff.forks import steps
from tapeduck.serve.exec.environment import Routes, find_routes
from tapeduck.serve.exec.forking import ForkedCall, fork, request_editor
from tapeduck.serve.exec.playing import PlaybackLog, play
from tapeduck.serve.exec.program import Exit, Program
from tapeduck.serve.exec.recording import TAG, for_one_program, new_tag, record
from tapeduck.store.errors import Inconclusive, TapeduckError, UsageError
from tapeduck.store.records import Call
from tapeduck.terminal import count_of, printable
from tapeduck.wire.jsontext import as_object, loads
from tapeduck.wire.paths import write_path

_MISSES_SHOWN = 3
_CALIBRATE = " If only times or ids differ, --calibrate finds the flags for that."
_NO_CALL = "It must take its base URL from OPENAI_BASE_URL or ANTHROPIC_BASE_URL."


@dataclass(frozen=True)
class Job:
    site: Site
    config: Config
    program: Program
    flags: dict[str, Any]

    def record(self) -> NoReturn:
        tag = new_tag()
        ended = record(self._routes(), self.program, tag)
        self._sum_up(tag)
        _leave(ended)

    def play(self, calls: list[Call]) -> NoReturn:
        recordings, log = self._recordings(Recordings, calls), PlaybackLog()
        ended = play(recordings, self.program, log, pace=self.flags["pace"])
        _show_problems(log)
        used = sum(bool(one.uses) for one in recordings.playable)
        _say(f"played {used:,} of {count_of(len(recordings.playable), 'recording')}, offline.")
        _leave(ended, _failure(log, _CALIBRATE))

    def calibrate(self, calls: list[Call]) -> NoReturn:
        recordings, log = self._recordings(LenientRecordings, calls), PlaybackLog()
        assert isinstance(recordings, LenientRecordings)
        ended = play(recordings, self.program, log, pace=self.flags["pace"])
        found = calibrate(recordings.pairs, self.flags["ignore"], self.flags["mask"])
        _show_problems(log)
        _say(f"{len(recordings.pairs):,} of {count_of(log.answers, 'call')} differed from the recording.")
        if recordings.pairs and (found.ignore or found.mask):
            _say("these flags cover the times and ids. They were not applied:")
            print(_as_flags(found.ignore, found.mask), flush=True)
        for recording, left in found.unexplained[:_MISSES_SHOWN]:
            _say(f"{recording} also differs in what looks like no time or id:")
            note("\n".join(difference_lines(left)))
        failure = _failure(log)
        if found.unexplained:
            paths = [write_path(one.path) for _, left in found.unexplained for one in left if is_in_body(one)]
            remedy = f" If not, add {_as_flags(list(dict.fromkeys(paths)), ())}" if paths else ""
            failure = TapeduckError(f"The program seems to have changed, so record it again.{remedy}")
        _leave(ended, failure)

    def fork(self, calls: list[Call]) -> NoReturn:
        flags, number, log, tag = self.flags, self.flags["fork_at"], PlaybackLog(), new_tag()
        recordings, routes = self._recordings(Recordings, calls), self._routes()
        _check_fork_point(calls, number, has_reply=flags["reply"] is not None)
        point = ForkPoint(number, flags["reply"], request_editor(flags["model"], flags["system_prompt"]))
        _say(f"{_fork_plan(calls, point, routes)} The program's own tools really run, from its first step.")
        tags = {TAG: tag, "fork_at": str(number)} | _ancestry(calls)
        ended, made = fork(routes, self.program, recordings, point, tags, log)
        _show_problems(log)
        has_forked = any(one.origin != "played" for one in made)
        if has_forked:
            _compare(calls, number, made)
        self._sum_up(tag)
        if log.problems:
            _leave(ended, _failure(log, _CALIBRATE))
        if not has_forked:
            _leave(ended, Inconclusive(f"The program ended before call {number}, so nothing was forked."))
        _leave(ended)

    def _routes(self) -> Routes:
        has_flag = self.flags["upstream"] is not None
        return find_routes(for_one_program(self.config), os.environ, has_flag=has_flag)

    def _recordings(self, kind: type[Recordings], calls: list[Call]) -> Recordings:
        recordings = kind(calls, Matcher(self.flags["ignore"], self.flags["mask"]), reuse=self.flags["reuse"])
        report_unplayable(calls)
        if not recordings.playable:
            raise Inconclusive("There is no recording to play, so the program was not run.")
        return recordings

    def _sum_up(self, tag: str) -> None:
        """A fault in the archive must not hide the program's own exit status."""
        places = (("--archive", self.site.archive), ("--config", self.site.config_file))
        where = [word for pair in places if pair[1] for word in map(str, pair)]
        try:
            lines = list(recorded_lines(self.site.open(self.config), (TAG, tag), where))
        except TapeduckError as error:
            lines = [f"the calls tagged {TAG}={tag} cannot be read just now: {error}"]
        for line in lines or [f"no call was recorded. {_NO_CALL}"]:
            _say(line)


def _check_fork_point(calls: list[Call], number: int, *, has_reply: bool) -> None:
    if number > len(calls) + 1:
        raise UsageError(
            f"--fork-at {number} is past the end: the recording has {count_of(len(calls), 'call')}."
        )
    for at, call in enumerate(calls[: number - 1], start=1):
        if reason := why_unplayable(call):
            raise UsageError(f"Call {at} cannot be played, being {reason}. Fork at {at} or before.")
    if has_reply and number <= len(calls) and not calls[number - 1].protocol.is_conversation:
        raise UsageError(f"--reply needs a turn of a conversation, and call {number} is none.")


def _fork_plan(calls: list[Call], point: ForkPoint, routes: Routes) -> str:
    """Names the upstream of the SDK that the recording used."""
    keys = {call.protocol.key_variable for call in calls}
    config, names = routes.config, {sdk.key_variable: name for sdk, name in routes.names.items()}
    urls = {config.upstreams[names[key]].url if key in names else config.upstream or "" for key in keys}
    edited = ", then the edited reply" * (point.reply is not None)
    played = f"playing {count_of(point.number - 1, 'call')}{edited}, then " * bool(point.number > 1 or edited)
    return f"{played}going live on {' and '.join(sorted(urls))}."


def _ancestry(calls: list[Call]) -> dict[str, str]:
    runs = {str(as_object(loads(call.tags or "{}")).get(TAG, "")) for call in calls}
    return {"fork_of": runs.pop()} if len(runs) == 1 and "" not in runs else {}


def _compare(calls: list[Call], number: int, made: list[ForkedCall]) -> None:
    after = [(at, one.call) for at, one in enumerate(made, start=1) if one.origin != "played"]
    if forked := steps(after):
        note("\n".join(fork_lines(steps(enumerate(calls[number - 1 :], start=number)), forked)))
    else:
        error = next(filter(None, (call.error for _, call in after)), None)
        _say("the fork got no reply to compare" + (f": {error}" if error else "."))


def _as_flags(ignore: Sequence[str], mask: Sequence[str]) -> str:
    pairs = [*(("--ignore", path) for path in ignore), *(("--mask", pattern) for pattern in mask)]
    return printable(shlex.join(word for pair in pairs for word in pair), one_line=True)


def _show_problems(log: PlaybackLog) -> None:
    for problem in log.problems[:_MISSES_SHOWN]:
        _say(problem)


def _failure(log: PlaybackLog, advice: str = "") -> TapeduckError | None:
    if log.problems:
        return TapeduckError(f"{count_of(len(log.problems), 'call')} could not be played.{advice}")
    return None if log.answers else Inconclusive(f"The program made no call. {_NO_CALL}")


def _leave(ended: Exit, failure: TapeduckError | None = None) -> NoReturn:
    """A program that failed keeps its own status."""
    if ended.left_processes:
        _say("ended the processes that the program left running.")
    if failure is not None:
        if ended.code == 0:
            raise failure
        note(str(failure))
    ended.pass_on()


def _say(text: str) -> None:
    note(f"tapeduck: {text}")
