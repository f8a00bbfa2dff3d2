"""The servers under test, as real processes on loopback. Their CPU and memory come from Linux's /proc."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tapeduck.store.archive import Archive
from tapeduck.store.ingest import coordination


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    archive: Archive | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    def family(self) -> list[int]:
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [self.process.pid, *(int(pid) for task in tasks for pid in task.read_text().split())]

    def cpu_seconds(self) -> list[float]:
        """Of each of its processes, with all their threads."""
        fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self.family()]
        return [(int(own[11]) + int(own[12])) / os.sysconf("SC_CLK_TCK") for own in fields]

    def megabytes(self, field: str = "VmRSS") -> list[float]:
        """Of each of its processes: VmRSS is now, and VmHWM the peak."""
        texts = [Path(f"/proc/{pid}/status").read_text() for pid in self.family()]
        return [int(text.split(f"{field}:")[1].split()[0]) / 1024 for text in texts if field in text]

    def settle(self) -> None:
        """Waits until every call so far is in the tables."""
        if self.archive is None:
            return
        asked = time.time()
        while (
            report := coordination.read_report(self.archive.folder)
        ).caught_up_at < asked or report.moved_at < asked:
            assert time.time() < asked + 900, "the archiver does not catch up"
            coordination.nudge(self.archive.folder, "move" if report.caught_up_at >= asked else "seal")
            time.sleep(0.05)
            while (self.archive.folder.run / "move.wanted").exists():
                time.sleep(0.01)

    def check_archived(self, call_ids: Sequence[str]) -> None:
        if self.archive is not None:
            sql = """SELECT count(*) FROM calls
                WHERE outcome = 'ok' AND notes IS NULL AND turn > 0 AND call_id IN (SELECT unnest(?))"""
            found = self.archive.query(sql, [list(call_ids)]).rows[0][0]
            assert found == len(call_ids) > 0, (
                f"{found} of {len(call_ids)} calls were decoded, linked and archived"
            )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(command: Sequence[object], port: int, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env={**os.environ, **(env or {})}
        )
        try:
            deadline = time.monotonic() + 180
            while not _answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read().decode()[-2000:]}")
                time.sleep(0.05)
            yield Server(process, port)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(120)
            process.kill()


@contextmanager
def gateway(*replies: Path) -> Iterator[Server]:
    port = free_port()
    with running([sys.executable, "-m", "benchmarks.rig.gateway", port, *replies], port) as server:
        yield server


@contextmanager
def floor(upstream: Server) -> Iterator[Server]:
    port = free_port()
    with running([sys.executable, "-m", "benchmarks.rig.floor", port, upstream.url], port) as server:
        yield server


@contextmanager
def tapeduck(
    upstream: Server, folder: Path | None = None, *flags: object, port: int = 0, config: object = os.devnull
) -> Iterator[Server]:
    """With its default settings: full recording, linking, checks and a log line for each call."""
    port = port or free_port()
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        serve = [
            "serve",
            "--upstream",
            upstream.url,
            "--port",
            port,
            "--archive",
            folder,
            "--config",
            config,
        ]
        with running([sys.executable, "-m", "tapeduck", *serve, *flags], port) as server:
            server.archive = Archive(folder)
            yield server


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
