"""The ways of `exec` that start from recordings: playing, calibrating and forking."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tapeduck.cli.commands.exec_job import NO_CALL, Job, leave, say, unseen_line
from tapeduck.cli.commands.playback import report_unplayable
from tapeduck.cli.output import note
from tapeduck.cli.views.fork import fork_lines
from tapeduck.cli.views.recorded_run import archive_faults
from tapeduck.exec.editing import ForkEdit, fork_edits
from tapeduck.exec.environment import Routes
from tapeduck.exec.forking import PLAYED_NOTE, fork
from tapeduck.exec.playing import PlaybackLog, play
from tapeduck.exec.program import Exit
from tapeduck.exec.recording import TAG, new_tag, prepare
from tapeduck.proxy.playback.calibration import LenientRecordings, calibrate, is_in_body
from tapeduck.proxy.playback.fork import ForkPoint
from tapeduck.proxy.playback.recordings import Recordings, difference_lines, why_unplayable
from tapeduck.replay.diff.forks import steps
from tapeduck.serve.match_rules import MatchRules
from tapeduck.store.errors import Inconclusive, TapeduckError, UsageError
from tapeduck.store.records import Call
from tapeduck.store.selection import Selection
from tapeduck.terminal import count_of, printable
from tapeduck.wire.jsontext import as_object, loads
from tapeduck.wire.paths import write_path

_MISSES_SHOWN = 3
_CALIBRATE = " If only times or ids differ, --calibrate finds the flags for that."


@dataclass(frozen=True)
class PlaybackJob(Job):
    fixture: str | None

    def run(self, calls: list[Call]) -> Exit:
        if self.flags["fork_at"]:
            return self.fork(calls)
        return self.calibrate(calls) if self.flags["calibrate"] else self.play(calls)

    def play(self, calls: list[Call]) -> Exit:
        recordings, log = self._recordings(Recordings, calls), PlaybackLog()
        ended = play(self.stage, self.config, recordings, log, pace=self.flags["pace"])
        failure = self._failure(log, _CALIBRATE)
        used = sum(bool(one.uses) for one in recordings.playable)
        say(f"played {used:,} of {count_of(len(recordings.playable), 'recording')}.")
        if unseen := unseen_line(self.stage.tunnels):
            say(unseen)
        return leave(ended, failure)

    def calibrate(self, calls: list[Call]) -> Exit:
        recordings, log = self._recordings(LenientRecordings, calls), PlaybackLog()
        assert isinstance(recordings, LenientRecordings)
        ended = play(self.stage, self.config, recordings, log, pace=self.flags["pace"])
        given = self._rules()
        found = calibrate(recordings.pairs, given.ignore, given.mask)
        failure = self._failure(log)
        say(f"{len(recordings.pairs):,} of {count_of(log.answers, 'call')} differed from the recording.")
        if recordings.pairs and (found.ignore or found.mask):
            say("these flags cover the times and ids:")
            print(_as_flags(found.ignore, found.mask), flush=True)
        if self.flags["save"] and self.fixture and (found.ignore or found.mask):
            path = MatchRules(found.ignore, found.mask).save_beside(self.fixture)
            say(f"saved in {path}, which every playback of the fixture reads.")
        for recording, left in found.unexplained[:_MISSES_SHOWN]:
            say(f"{recording} also differs in what looks like no time or id:")
            note("\n".join(difference_lines(left)))
        if found.unexplained:
            paths = [write_path(one.path) for _, left in found.unexplained for one in left if is_in_body(one)]
            remedy = f" If not, add {_as_flags(list(dict.fromkeys(paths)), ())}" if paths else ""
            failure = TapeduckError(f"The program seems to have changed, so record it again.{remedy}")
        return leave(ended, failure)

    def fork(self, calls: list[Call]) -> Exit:
        point = ForkPoint(
            None if self.flags["fork_at"] == "miss" else self.flags["fork_at"], self.flags["reply"]
        )
        recordings, routes, edit = self._recordings(Recordings, calls), self._routes(), self._edit()
        log, tag = PlaybackLog(), new_tag()
        if point.number is not None:
            _check_fork_point(calls, point.number, has_reply=point.reply is not None)
        say(f"{_fork_plan(point, edit, routes)} The program's own tools really run, from its first step.")
        tags = {TAG: tag} | _ancestry(calls)
        router = prepare(routes.config, tags, self.second)
        forked = fork(self.stage, routes, router, recordings, point, edit, tags, log)
        summary = self._archive_calls(tag)
        failure = self._problems(log, _CALIBRATE)
        if forked.adjustments:
            say(f"live calls were adjusted: {'; '.join(forked.adjustments)}.")
        if forked.number is not None:
            if point.number is None:
                say(f"forked at call {forked.number}, the first that was not recorded.")
            self._compare(calls, forked.number, tag)
        if forked.number or point.number:
            self._sum_up(summary)
        if failure is None and forked.number is None:
            reason = f"The program ended before call {point.number}" if point.number else "No request missed"
            failure = Inconclusive(f"{reason}, so nothing was forked.")
        return leave(forked.ended, failure)

    def _rules(self) -> MatchRules:
        return MatchRules(self.flags["ignore"], self.flags["mask"]).with_those_of(self.fixture)

    def _edit(self) -> ForkEdit:
        """A model's own name may hold `@`, so only the name of a configured upstream is split off."""
        model, prompt = self.flags["model"], self.flags["system_prompt"]
        name, _, place = (model or "").rpartition("@")
        if name and place in self.config.upstreams:
            return ForkEdit(name, prompt, place, self.config.upstreams[place].protocol)
        return ForkEdit(model, prompt)

    def _recordings(self, kind: type[Recordings], calls: list[Call]) -> Recordings:
        recordings = kind(calls, self._rules().matcher(), reuse=self.flags["reuse"], edits=fork_edits(calls))
        report_unplayable(calls)
        if not recordings.playable:
            raise Inconclusive("There is no recording to play, so the program was not run.")
        return recordings

    def _problems(self, log: PlaybackLog, advice: str) -> TapeduckError | None:
        """Shows the calls that got no answer, and returns the failure that they make."""
        for problem in log.problems[:_MISSES_SHOWN]:
            say(problem)
        tunnels, failures = self.stage.tunnels, []
        if log.problems:
            failures.append(f"{count_of(len(log.problems), 'call')} could not be played.{advice}")
        if refused := tunnels.hosts_that_were("refused"):
            failures.append(
                f"Playback refused the program's calls to {', '.join(refused)}. "
                "Record and play them with --intercept."
            )
        if distrusted := tunnels.hosts_that_were("distrusted"):
            failures.append(f"The program did not accept tapeduck's certificate for {', '.join(distrusted)}.")
        return TapeduckError(" ".join(failures)) if failures else None

    def _failure(self, log: PlaybackLog, advice: str = "") -> TapeduckError | None:
        failure = self._problems(log, advice)
        return failure if failure or log.answers else Inconclusive(f"The program made no call. {NO_CALL}")

    def _compare(self, calls: list[Call], number: int, tag: str) -> None:
        try:
            made = list(self.site.open(self.config).calls(Selection(tags=[(TAG, tag)])))
        except archive_faults():
            return  # the summary says why
        after = [(at, call) for at, call in enumerate(made, start=1) if PLAYED_NOTE not in call.notes]
        forked = steps(after)
        if any(step.call.response is None for step in forked):
            say("the fork's text was not kept, so it cannot be compared.")
        elif forked:
            note("\n".join(fork_lines(steps(enumerate(calls[number - 1 :], start=number)), forked)))
        else:
            error = next(filter(None, (call.error for _, call in after)), None)
            say("the fork got no reply to compare" + (f": {error}" if error else "."))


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


def _fork_plan(point: ForkPoint, edit: ForkEdit, routes: Routes) -> str:
    parts = []
    if point.number is None:
        parts.append("playing until a request misses")
    elif point.number > 1:
        parts.append(f"playing {count_of(point.number - 1, 'call')}")
    if point.reply is not None:
        parts.append("giving the edited reply")
    place = "the program's upstreams" if edit.upstream is None else routes.config.upstreams[edit.upstream].url
    return ", then ".join([*parts, f"going live on {place}."])


def _ancestry(calls: list[Call]) -> dict[str, str]:
    runs = {str(as_object(loads(call.tags or "{}")).get(TAG, "")) for call in calls}
    return {"fork_of": runs.pop()} if len(runs) == 1 and "" not in runs else {}


def _as_flags(ignore: Sequence[str], mask: Sequence[str]) -> str:
    pairs = [*(("--ignore", path) for path in ignore), *(("--mask", pattern) for pattern in mask)]
    return printable(shlex.join(word for pair in pairs for word in pair), one_line=True)
