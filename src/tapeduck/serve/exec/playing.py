"""Answering one program from recordings."""

from functools import partial

from tapeduck.proxy.playback.player import Listener, Player
from tapeduck.proxy.playback.recordings import Miss, Recordings
from tapeduck.proxy.playback.server import running_playback
from tapeduck.serve.exec.hosting import run_against
from tapeduck.serve.exec.program import Exit, Program
from tapeduck.store.records import Exchange


class PlaybackLog(Listener):
    """Kept until the program ends, so that a miss is not buried under its output."""

    def __init__(self) -> None:
        self.answers = 0
        self.problems: list[str] = []

    def answered(self, exchange: Exchange, source: str) -> None:
        self.answers += 1

    def missed(self, miss: Miss) -> None:
        self.problems.append(str(miss))

    def failed(self, error: Exception) -> None:
        self.problems.append(f"A call could not be answered: {error}")


def play(recordings: Recordings, program: Program, log: PlaybackLog, *, pace: bool = False) -> Exit:
    return run_against(partial(running_playback, player=Player(recordings, log, pace=pace)), program)
