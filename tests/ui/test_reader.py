import asyncio
import threading
from contextlib import closing

from tapeduck.store.db import database
from tapeduck.ui.reader import Reader
from tests.support import traffic


async def test_a_page_that_nobody_waits_for_is_stopped_and_lets_go_of_the_file(archive):
    traffic.record(archive, [traffic.chat([traffic.user("Hi")])])
    at_work = threading.Event()

    def slow(opened):
        with opened.connect() as connection:
            endless = connection.execute("FROM range(10000000000)")
            while endless.fetchmany(1000):
                at_work.set()

    with closing(Reader(archive)) as reader:
        abandoned = asyncio.create_task(reader.read(slow))
        assert await asyncio.to_thread(at_work.wait, 60)
        abandoned.cancel()
        assert await reader.read(lambda opened: opened.query("SELECT count(*) FROM calls").rows) == [(1,)]
        with database.writing(archive.folder, timeout=0):
            pass
