"""Running the user's program as if nothing stood between it and the shell.

On a terminal it shares our process group, so that it can read the keyboard, and Ctrl-C and Ctrl-Z reach it
as ever. Elsewhere it gets a group of its own, and we hand each signal on. Either way it gets a signal once.
"""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

from tapeduck.store.errors import TapeduckError

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
_WINDING_DOWN_SECONDS = 0.5
"""A helper such as `tee` ends by itself just after the program, and must get to flush."""
_GRACE_SECONDS = 2.0
_MARK = "OPENAI_BASE_URL"
"""Its value holds our port, so only the program's descendants have it."""


class CommandNotFound(TapeduckError):
    exit_status = 127


class NotRunnable(TapeduckError):
    exit_status = 126


@dataclass(frozen=True)
class Exit:
    code: int
    """Negative for a signal, as in `subprocess`."""
    left_processes: bool
    """Whether some that it had started had to be ended."""

    @property
    def status(self) -> int:
        """As a shell reports it."""
        return self.code if self.code >= 0 else 128 - self.code

    def pass_on(self) -> NoReturn:
        if self.code == -signal.SIGINT and _has_terminal():
            # A shell leaves its loop only for a command that died of the Ctrl-C.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        sys.exit(self.status)


@dataclass(frozen=True)
class Program:
    """Make it before any server starts, for those raise the limit on open files."""

    command: Sequence[str]
    umask: int = -1
    stdout: int | None = None
    open_files: tuple[int, int] = field(default_factory=lambda: resource.getrlimit(resource.RLIMIT_NOFILE))

    def run(self, environment: Mapping[str, str], on_start: Callable[[], None]) -> Exit:
        """Call it in the main thread."""
        is_shared = _has_terminal()
        process: subprocess.Popen[bytes] | None = None
        early: list[int] = []

        def pass_on(number: int) -> None:
            if process is None:
                early.append(number)
            elif process.returncode is None:
                _send(process.pid if is_shared else -process.pid, number)

        def on_signal(number: int) -> None:
            """With no word of the sender, a signal that a key sends is taken to come from that key."""
            if process is None or not (is_shared and number in _FROM_KEYBOARD):
                pass_on(number)

        with _handling(on_signal) as handled:
            process = self._start(environment, is_shared)
            on_start()
            for number in early:
                pass_on(number)
            if is_shared:
                _watch_senders(process, handled, pass_on)
            code = process.wait()
            mark = f"{_MARK}={environment[_MARK]}".encode()
            left = _end_all(
                partial(_marked_in_our_group, mark) if is_shared else partial(_group, process.pid)
            )
        return Exit(code, left)

    def _start(self, environment: Mapping[str, str], is_shared: bool) -> "subprocess.Popen[bytes]":
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

        # If the caller ignores SIGCHLD, the system would discard the program's exit status.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def prepare() -> None:
            signal.signal(signal.SIGCHLD, on_child)
            resource.setrlimit(resource.RLIMIT_NOFILE, self.open_files)
            if prctl is not None:  # kill -9 is the one signal that we cannot hand on
                prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

        try:
            return subprocess.Popen(
                self.command,
                env=environment,
                stdout=self.stdout,
                umask=self.umask,
                close_fds=False,  # ours close by themselves, and the shell's are the program's
                process_group=None if is_shared else 0,
                preexec_fn=prepare,
            )
        except FileNotFoundError:
            raise CommandNotFound(f"Cannot run {self.command[0]}: there is no such command.") from None
        except OSError as error:
            raise NotRunnable(f"Cannot run {self.command[0]}: {error.strerror}.") from None


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


@contextmanager
def _handling(on_signal: Callable[[int], None]) -> Iterator[list[signal.Signals]]:
    """A signal that we were told to ignore, as by nohup, stays ignored for the program too."""
    handled = [number for number in _PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: on_signal(number)) for number in handled}
    try:
        yield handled
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _watch_senders(
    process: "subprocess.Popen[bytes]", handled: list[signal.Signals], pass_on: Callable[[int], None]
) -> None:
    """Linux says who sent a signal, so `kill -INT` can be told from Ctrl-C, which the program had too."""
    if sys.platform == "linux":
        awaited = [*handled, signal.SIGCHLD]
        before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        try:
            while process.poll() is None:
                found = signal.sigtimedwait(awaited, 0.2)
                if found and found.si_signo in handled:
                    is_key = found.si_code == _SI_KERNEL and found.si_signo in _FROM_KEYBOARD
                    if not is_key:
                        pass_on(found.si_signo)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_all(find: Callable[[], list[int]]) -> bool:
    """Their proxy is about to go. Returns whether there were any."""
    if not (found := _remaining(find, _WINDING_DOWN_SECONDS)):
        return False
    for target in found:
        _send(target, signal.SIGTERM)
    for target in _remaining(find, _GRACE_SECONDS):
        _send(target, signal.SIGKILL)
    return True


def _remaining(find: Callable[[], list[int]], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def _group(leader: int) -> list[int]:
    """As a target for `_send`, while any process is in it."""
    return [-leader] if _send(-leader, 0) else []


def _marked_in_our_group(mark: bytes) -> list[int]:
    """The group may also hold the rest of a pipeline, and the script that called us."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pid = int(folder.name)
            if os.getpgid(pid) == os.getpgrp() and mark in (folder / "environ").read_bytes().split(b"\0"):
                found.append(pid)
    return found


def _send(target: int, number: int) -> bool:
    """To a process, or to a group if `target` is negative. Returns whether it was there."""
    try:
        os.kill(target, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
