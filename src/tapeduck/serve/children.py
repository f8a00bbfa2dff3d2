"""Child processes that are restarted when they die, and that never outlive their parent.

A child's standard input is a pipe from the parent. It carries the config, and then stays open: the
kernel closes it however the parent ends.
"""

import asyncio
import ctypes
import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from tapeduck.config import Config

log = logging.getLogger(__name__)

_RESTART_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


class Child:
    def __init__(self, name: str, module: str, config: Config, descriptors: Sequence[int] = ()) -> None:
        self._name, self._module, self._config, self._descriptors = name, module, config, descriptors
        self._process: asyncio.subprocess.Process | None = None
        self._is_stopping = False
        self._keeper = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        """Asks it to finish its work, and waits until it has."""
        self._is_stopping = True
        self._ask_to_stop()
        await self._keeper

    async def _keep_running(self) -> None:
        while True:
            try:
                status = await self._run_once()
            except OSError as error:
                log.error("Cannot start the %s: %s.", self._name, error.strerror)
            else:
                if not self._is_stopping:
                    log.error("The %s ended with status %d, and is being restarted.", self._name, status)
            if self._is_stopping:
                return
            await asyncio.sleep(_RESTART_SECONDS)

    async def _run_once(self) -> int:
        # -P keeps the working directory, and so the user's own modules, off the path.
        # Its own session keeps Ctrl-C from it: the parent stops its children in the right order.
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", self._module, *map(str, self._descriptors)),
            stdin=asyncio.subprocess.PIPE,
            pass_fds=self._descriptors,
            start_new_session=True,
        )
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps(self._config))
        if self._is_stopping:
            self._ask_to_stop()
        return await self._process.wait()

    def _ask_to_stop(self) -> None:
        """By the pipe, which waits for a child that is still starting. A signal would kill that one."""
        if self._process is not None and self._process.stdin is not None:
            with suppress(OSError, RuntimeError):
                self._process.stdin.write(b".")


def be_child() -> tuple[Config, threading.Event]:
    """The child's side. Returns the config, and an event that is set when it should finish and exit."""
    if sys.platform == "linux":  # the thread below cannot run in a child that is stopped, or stuck in C
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    pipe = os.fdopen(os.dup(0), "rb")
    try:
        config: Config = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        os._exit(1)

    def watch_parent() -> None:
        while pipe.read(1):
            stop.set()
        os._exit(1)

    threading.Thread(target=watch_parent, name="parent-watch", daemon=True).start()
    return config, stop
