"""Sifting a run, its gate, and following one that is at work."""

import asyncio
import re
import subprocess
import threading

import pytest
from aiohttp import web

from tapeduck.replay.run.run_log import run_lock
from tapeduck.store.ids import new_id
from tests.support import traffic
from tests.support.processes import TAPEDUCK, wait_for
from tests.ui.support import get


@pytest.fixture
def run_page(agent_site):
    return lambda **query: get(agent_site.server, f"/runs/{agent_site.run_id}", **query)


def orders(page):
    return sorted(map(int, re.findall(r"Please refund order (\d+)", page.text)))


@pytest.mark.parametrize(
    ("query", "numbers"),
    [
        ({"kind": "tool_call"}, [*range(12), 17, 18, 19]),
        ({"kind": "tool"}, [17, 18, 19]),
        ({"impact": "action", "kind": "argument"}, range(12)),
        ({"impact": "answer"}, [20, 21]),
        ({"impact": "wording"}, [22]),
        ({"impact": "answer", "kind": "argument"}, []),
        ({"grade": "worse"}, range(12)),
        ({"kind": "tool_call", "model": "steady"}, []),
    ],
)
def test_differences_are_filtered_by_their_changes(run_page, query, numbers):
    assert orders(run_page(**query)) == list(numbers)


def test_an_unknown_impact_is_explained(run_page):
    assert "is not one of action" in run_page(impact="grave", status=400).text


def test_each_pattern_leads_to_as_many_results_as_it_counts(run_page, agent_site):
    page = run_page()
    assert "refund: amount changed ▲ action such as refund: amount 120 → 1200" in page.text
    counts = re.findall(r'pattern=.*?<td class="count">(\d+)', page.html, re.DOTALL)
    assert counts == ["12", "3", "3", "2"]
    assert [str(len(orders(get(agent_site.server, row)))) for row in page.rows] == counts


def test_each_candidates_gate_is_plain_on_the_page_and_in_the_lists(run_page, agent_site):
    page = run_page()
    assert re.search(r"rash ✕ gate: fail .* 12 worse .* steady ✓ gate: pass", page.text)
    worse = re.search(r"worse 30.0% \(95% interval (\S+ to \S+);", page.text)[1]
    assert f'aria-label="95% interval: {worse}"' in page.html
    for address in ("/runs", "/"):
        assert "done ✕ rash: fail ✓ steady: pass" in get(agent_site.server, address).text


def test_tool_arguments_are_indented_on_the_page_and_in_the_report(run_page, agent_site, run):
    report = run("report", "--format", "html", *agent_site.flags, status=None).stdout
    for html in (run_page(kind="argument").html, report):
        assert "refund({\n  &#34;amount&#34;: <ins>1200</ins>,\n  &#34;order&#34;" in html


def test_a_page_past_the_end_gives_the_last(run_page, agent_site):
    page = run_page(page=9)
    assert "18 results" in page.text
    assert len(orders(page)) == 18
    listed = get(agent_site.server, "/runs", page=9)
    assert listed.rows == [f"/runs/{agent_site.run_id}"]
    assert all("There is no page 9. This is page 1, the last." in one.text for one in (page, listed))


def test_a_run_that_has_written_nothing_yet_is_starting(agent_site):
    run_id = new_id()
    with run_lock(agent_site.archive, run_id).attempt():
        assert "It is starting" in get(agent_site.server, f"/runs/{run_id[-12:]}").text
    get(agent_site.server, f"/runs/{run_id[-12:]}", status=404)


def test_a_run_is_followed_from_the_moment_that_its_id_is_printed(archive, start, gateway, browser):
    released = threading.Event()

    async def answer(request, seen):
        while "Slow" in seen.body.decode() and not released.is_set():
            await asyncio.sleep(0.01)
        return web.json_response(traffic.completion("Hello."))

    gateway.answer = answer
    traffic.record(archive, [traffic.chat([traffic.user(text)]) for text in ("Quick", "Slow")])
    server = start("ui")
    command = [*TAPEDUCK, "replay", "--model", "small", "--upstream", gateway.url]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as replay:
        try:
            address = next(f"/runs/{line.split()[1]}" for line in replay.stderr if line.endswith("starts.\n"))
            assert "data-running" in get(server, address).html
            wait_for(lambda: "1 of 2 results" in get(server, "/runs").text)
            with browser.new_page() as page:
                page.goto(server.url + address)
                assert "1 of 2 results" in page.locator(".heading").first.inner_text()
                released.set()
                page.wait_for_selector("main:not([data-running])")
                assert "2 same" in page.locator(".models").inner_text()
        finally:
            released.set()
