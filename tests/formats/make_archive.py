"""Writes the sample archive of the present format: python -m tests.formats.make_archive

Run it once for each new format, and never again for one that was released. The sample has calls in the
tables, in the tail and in the journal of a dead proxy, and beside it what its views must show.
"""

import asyncio
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tapeduck.store.archive import Archive
from tapeduck.store.folder import FORMAT_VERSION
from tapeduck.store.ingest import coordination
from tests.formats.test_released_archives import read_views
from tests.store.test_archive import ODD_BODIES, RESPONSES_BODIES
from tests.store.test_journal import begin, write_calls
from tests.support import messages, traffic
from tests.support.processes import TAPEDUCK

HERE = Path(__file__).parent


async def leave_a_journal(archive):
    recorder = write_calls(archive.folder, 0)
    long = begin(recorder, "open across a seal")
    write_calls(archive.folder, 2, recorder)
    with coordination.take_over(archive.folder, archive.settings, None) as archiver:
        archiver.seal_all()
    long.response(200, (("Content-Type", "text/event-stream"),))
    for event in traffic.stream(*map(str, range(60))):
        long.chunk(event)
    long.end("complete")
    begin(recorder, "never answered")
    recorder.close()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*TAPEDUCK, "demo", "--archive", "archive"], cwd=scratch, check=True)
        archive = Archive(Path(scratch) / "archive")
        odd = [traffic.exchange(body, b"\xff") for body in ODD_BODIES]
        odd += [traffic.exchange(body, b"{}", path="/v1/responses") for body in RESPONSES_BODIES]
        traffic.record(archive, [*odd, traffic.chat([traffic.user("Not kept")], tier="metadata")])
        traffic.record(archive, messages.tool_loop("ann"))
        asyncio.run(leave_a_journal(archive))
        for part in (archive.folder.run, archive.folder.cache):
            shutil.rmtree(part)
        with tarfile.open(HERE / f"archive-{FORMAT_VERSION}.tar.xz", "w:xz") as packed:
            packed.add(archive.folder.root, "archive", filter=anonymous)
        archive.catch_up()
        views = json.dumps(read_views(archive), indent=1, sort_keys=True)
        (HERE / f"archive-{FORMAT_VERSION}.json").write_text(views + "\n")


if __name__ == "__main__":
    main()
