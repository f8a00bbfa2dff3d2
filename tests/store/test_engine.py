"""An engine is used again, and no use may show in the next."""

import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import duckdb
import pytest

import tapeduck
from tapeduck.store.contents import Contents
from tapeduck.store.db.engine import adjust, beware_of, memory_connection, use_kept
from tapeduck.store.decoder import Decoder
from tapeduck.store.errors import UsageError
from tapeduck.store.ingest import coordination
from tapeduck.store.locks import own_descriptors
from tests.support import traffic
from tests.transfer.in_process import tapeduck as tapeduck_command

STATE = """
    SELECT name, value FROM duckdb_settings()
    UNION ALL SELECT database_name, path FROM duckdb_databases() WHERE NOT database_name ^@ 'kept_'
    UNION ALL SELECT table_name, 'table' FROM duckdb_tables()
    UNION ALL SELECT function_name, 'macro' FROM duckdb_functions() WHERE database_name = 'memory'
    UNION ALL SELECT name, 'variable' FROM duckdb_variables()
    UNION ALL SELECT current_database(), 'current'
    ORDER BY ALL"""


@pytest.mark.parametrize(
    "use",
    [
        "CREATE TABLE t (a INT); CREATE TEMP TABLE u (a INT); CREATE MACRO m() AS 1; SET VARIABLE v = 1",
        "SET threads = 7; SET memory_limit = '99MB'; SET GLOBAL TimeZone = 'Asia/Tokyo'",
        "SET enable_external_access = false; SET lock_configuration = true",
        """ATTACH 'a.duckdb' AS "a""b"; ATTACH ':memory:' AS c; USE c; DETACH memory""",
        "ATTACH ':memory:' AS aside",
        "BEGIN; CREATE TABLE t (a INT)",
    ],
)
def test_a_users_statement_does_not_show_in_the_next_use(use):
    with memory_connection() as connection:
        before = connection.execute(STATE).fetchall()
        beware_of(connection, use)
        connection.execute(use)
    with memory_connection() as connection:
        assert connection.execute(STATE).fetchall() == before


def test_it_is_started_once_and_found_as_new(monkeypatch):
    with memory_connection() as connection:
        before = connection.execute(STATE).fetchall()
        connection.execute("""
            ATTACH 'a.duckdb'; CREATE TABLE t (a INT); CREATE TEMP TABLE u (a INT); USE a;
            SET TimeZone = 'Asia/Tokyo'; SET VARIABLE v = 1""")
        adjust(connection, threads=7, memory_limit="99MB", temp_directory="b", max_vacuum_tasks=0)
        assert connection.execute("SELECT current_setting('threads')").fetchall() == [(7,)]
    monkeypatch.delattr(duckdb, "connect")
    with memory_connection() as connection:
        assert connection.execute(STATE).fetchall() == before


def test_work_on_an_archive_leaves_it_as_new(archive):
    with memory_connection() as connection:
        before = connection.execute(STATE).fetchall()
    traffic.record(archive, [traffic.chat([traffic.user("Hi")], meta={"user": "ann"})])
    tapeduck_command("status")
    tapeduck_command("forget", "--user", "ann", "--yes")
    with memory_connection() as first, memory_connection() as second:
        assert first.execute(STATE).fetchall() == second.execute(STATE).fetchall() == before


def test_a_kept_database_is_filled_once_for_a_key_and_is_not_where_the_next_use_begins():
    filled = []
    for key in ("a", "a", "b", "a"):
        with memory_connection() as connection:
            assert connection.execute("SELECT current_database()").fetchall() == [("memory",)]
            use_kept(connection, key, partial(filled.append, key))
    assert filled == ["a", "b", "a"]


def test_the_source_changes_an_engines_settings_only_through_adjust():
    """The time zone is a connection's own, and the page's console has a process to itself."""
    sources = [
        file for file in Path(tapeduck.__file__).parent.glob("*/**/*.py") if file.name != "confined.py"
    ]
    changed = {name for file in sources for name in re.findall(r'(?:"|; )SET (\w+) =', file.read_text())}
    assert changed == {"TimeZone"}


def test_a_readers_setting_does_not_reach_its_next_query(archive):
    traffic.record(archive, [traffic.chat([traffic.user("Hi")])])
    reader = tapeduck.open_archive()
    for ask in (reader.query, reader.arrow):
        ask("SET GLOBAL default_order = 'DESC'; SELECT 1")
        assert reader.query("FROM range(2) ORDER BY 1").rows == [(0,), (1,)]


def test_copies_that_need_views_in_memory_each_show_their_own_calls(archive):
    for count in (1, 2):
        with archive.journal("proxy"):  # while one records, the stored views name this folder's tail
            traffic.record(archive, [traffic.chat([traffic.user("Hi")])])
            shutil.copytree("archive", f"copy-{count}")
    counts = [Contents(f"copy-{count}").query("SELECT count(*) FROM calls").rows for count in (1, 2, 1)]
    assert counts == [[(1,)], [(2,)], [(1,)]]


def test_reads_that_are_kept_open_share_a_connection_until_an_error_a_write_or_the_end(archive):
    def connection():
        with archive.connect() as found:
            return found

    traffic.record(archive, [traffic.chat([traffic.user("Hi")])])
    with archive.kept_open():
        first = connection()
        with archive.kept_open(), archive.connect() as outer:
            assert outer is first is not connection()
        assert connection() is first
        with pytest.raises(UsageError):
            archive.query("FROM nowhere")
        assert connection() is not first
        traffic.record(archive, [traffic.chat([traffic.user("Again")])])
        assert archive.query("SELECT count(*) FROM calls").rows == [(2,)]
    with archive.kept_open():
        assert connection() is connection()
    assert own_descriptors(archive.folder.database) == []


def test_reads_that_are_kept_open_show_a_tail_file_that_came_meanwhile(archive):
    traffic.record(archive, [traffic.chat([traffic.user("Hi")])])
    with archive.journal("test") as journal:
        journal.add_call(Decoder().decode(traffic.chat([traffic.user("Again")])))
    with archive.kept_open(), coordination.take_over(archive.folder, archive.settings, None) as archiver:
        assert archive.query("SELECT count(*) FROM calls").rows == [(1,)]
        archiver.seal_all()
        assert archive.query("SELECT count(*) FROM calls").rows == [(2,)]


def test_a_file_is_whole_and_free_once_the_use_ends(tmp_path):
    with memory_connection() as connection:
        connection.execute("ATTACH 'a.duckdb'; CREATE TABLE a.t AS SELECT 7")
    assert [file.name for file in tmp_path.iterdir()] == ["a.duckdb"]
    code = "import duckdb; print(duckdb.connect('a.duckdb').sql('FROM t').fetchall())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"[(7,)]\n"


def test_a_forked_child_queries_and_ends():
    code = """
import os
from tapeduck.store.db.engine import memory_connection

def total():
    with memory_connection() as connection:
        return connection.sql("SELECT sum(range) FROM range(1000000)").fetchall()[0][0]

total()
if os.fork():
    assert os.wait()[1] == 0
print(total())"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=100).split() == [b"499999500000"] * 2
