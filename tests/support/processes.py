"""tapeduck as real processes."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.forked import spawn

TAPEDUCK = [sys.executable, "-P", "-m", "tapeduck"]


def wait_for(condition, timeout=60):
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_alive(pid):
    return _state(pid) not in ("", "Z")


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: _state(pid) == "T")


def _state(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listed.stdout.strip()[:1]


@contextmanager
def running(*arguments, log="running.log"):
    """A command that is killed when the block ends. `said(pattern)` waits for that on its stderr."""
    Path(log).write_bytes(b"")
    process = spawn([*TAPEDUCK, *arguments], stderr=log)
    process.said = lambda pattern: wait_for(lambda: re.search(pattern, Path(log).read_text()))
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Server:
    """A command that prints its URL on stderr and runs until it is stopped."""

    def __init__(self, arguments, log: Path, env=None):
        self._log = log
        log.write_bytes(b"")
        self.process = spawn([*TAPEDUCK, *arguments], env=env, stderr=log)
        try:
            self.url = wait_for(self._announced)[0]
        except BaseException:
            self.kill()
            raise
        self.base_url = self.url + "/v1"

    @property
    def log(self):
        return self._log.read_text()

    def children(self, name=""):
        found = subprocess.run(
            ["pgrep", "-P", str(self.process.pid), "-f", f"tapeduck.*{name}"], capture_output=True
        )
        return [int(pid) for pid in found.stdout.split()]

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _announced(self):
        assert self.process.poll() is None, self.log
        return re.search(r"http://[\d.]+:\d+", self.log)
