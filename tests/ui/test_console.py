import csv
import http.client
import io
import subprocess
from contextlib import closing
from urllib.parse import urlencode, urlsplit

import pytest

from tapeduck.store.locks import FileLock
from tapeduck.ui.pages.sql import EXAMPLES
from tests.support import traffic
from tests.support.processes import TAPEDUCK, is_alive, wait_for
from tests.ui.support import get

ENDLESS = "SELECT sum(hash(range)) FROM range(1000000000000)"


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_gives_rows(site, name):
    assert "<td" in get(site.server, "/sql", q=EXAMPLES[name]).html


def test_the_schema_is_listed_with_its_comments(site):
    assert "first_token_ms double From the request to the first text" in get(site.server, "/sql").text


def test_a_long_result_is_cut_on_the_page_and_whole_in_the_csv(site):
    query = "SELECT range AS n FROM range(3000); -- a remark"
    assert "The first 500 rows" in get(site.server, "/sql", q=query).text
    lines = get(site.server, "/sql", q=query, format="csv").body.split()
    assert lines == [b"n", *(b"%d" % n for n in range(3000))]


def test_the_csv_holds_no_live_formula(site):
    query = """SELECT reply_text AS "@name", -1.5, NULL FROM calls WHERE reply_text ^@ '='"""
    header, row = csv.reader(io.StringIO(get(site.server, "/sql", q=query, format="csv").html))
    assert (header[0], row) == ("'@name", ["'=1+1", "-1.5", ""])


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("SELECT nope FROM calls", '"nope" not found'),
        ("DELETE FROM store.call_rows", "single SELECT"),
        ("SELECT 1; SET enable_external_access = true", "single SELECT"),
        ("WITH d AS (COPY (SELECT 1) TO '{tail}/x.parquet') SELECT 1", "COPY"),
        ("FROM enable_logging(storage = 'file', storage_path = '{tail}/x.csv')", "locked"),
        ("FROM read_text('{note}')", "Permission Error"),
        ("FROM read_text('{tail}/../../ui.log')", "Permission Error"),
        ("SELECT len(repeat('x', 3000000000))", "more memory than the console allows"),
    ],
)
def test_a_query_can_only_read_the_archive(site, tmp_path, query, words):
    note, tail = tmp_path / "note.txt", site.archive.folder.tail
    note.write_text("Not for the page.")
    assert words in get(site.server, "/sql", q=query.format(tail=tail, note=note), status=400).text
    assert not list(tail.iterdir())


def test_a_link_from_another_site_fills_in_a_query_and_does_not_run_it(site):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    page = get(site.server, "/sql", q="SELECT 6 * 7", headers=link)
    assert "SELECT 6 * 7</textarea>" in page.html
    assert "<td" not in page.html


def test_a_query_is_stopped_at_the_time_limit(archive, start):
    traffic.record(archive, [traffic.chat([traffic.user("Hi")])])
    server = start("ui", "--sql-timeout", 0.3)
    assert "stopped after 0.3 s" in get(server, "/sql", q=ENDLESS, status=400).text
    assert not server.children("confined")


@pytest.mark.parametrize("ending", ["the visitor leaves", "the server is killed"])
def test_a_query_blocks_no_page_and_outlives_nobody(archive, start, ending):
    def is_reading():
        with FileLock(archive.folder.run / "file.lock").attempt() as is_free:
            return not is_free

    traffic.record(archive, [traffic.chat([traffic.user("Hi")])])
    server = start("ui", "--sql-timeout", 120)
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc)) as visitor:
        visitor.request("GET", "/sql?" + urlencode({"q": ENDLESS}))
        (child,) = wait_for(lambda: server.children("confined"))
        wait_for(is_reading)
        assert len(get(server, "/calls").rows) == 1
        visitor.close() if ending == "the visitor leaves" else server.kill()
        wait_for(lambda: not is_alive(child), timeout=30)


def test_a_syntax_error_is_shown_on_its_line(site):
    page = get(site.server, "/sql", q="SELECT '会話', 1\nFROM calls\nWHERE turn = = 2", status=400)
    assert "\nLINE 3: WHERE turn = = 2\n" + " " * len("LINE 3: WHERE turn = ") + "^" in page.html


def test_a_csv_file_tells_excel_that_it_is_utf_8(site, tmp_path):
    query, expected = "SELECT '会話' AS word", ["\ufeffword", "会話"]
    assert get(site.server, "/sql", q=query, format="csv").html.split() == expected
    command = [*TAPEDUCK, "sql", query, "--format", "csv", "--archive", site.archive.folder.root]
    with (tmp_path / "words.csv").open("wb") as file:
        subprocess.run(command, stdout=file, check=True)
    assert (tmp_path / "words.csv").read_bytes().decode().split() == expected
    assert subprocess.run(command, capture_output=True).stdout.decode() == "word\n会話\n"
