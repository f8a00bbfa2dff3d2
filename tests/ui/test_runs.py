"""Sifting a run, its gate, and following one that is at work."""

import asyncio
import json
import re
import threading

import pytest
from aiohttp import web

from tapeduck.replay.run.run_log import run_lock
from tapeduck.store.ids import new_id
from tests.replay.scripts import answering, last_text, questions, ranking, refusal
from tests.support import traffic
from tests.support.processes import running, wait_for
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
    worse = re.search(r"worse: 30.0% \(95% interval (\S+ to \S+);", page.text)[1]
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
    with running("replay", "--model", "small", "--upstream", gateway.url) as replay:
        address = "/runs/" + replay.said(r"Run (\w+) starts")[1]
        assert "data-running" in get(server, address).html
        wait_for(lambda: "1 of 2 results" in get(server, "/runs").text)
        with browser.new_page() as page:
            page.goto(server.url + address)
            assert "1 of 2 results" in page.locator(".heading").first.inner_text()
            released.set()
            page.wait_for_selector("main:not([data-running])")
            assert "2 same" in page.locator(".models").inner_text()


@pytest.fixture
def replayed(archive, gateway, run, start):
    """Replays `calls` on models that answer as `reply` says, and gives the run's page."""
    server = start("ui")

    def replayed(calls, reply, *flags, status=0):
        traffic.record(archive, calls)
        answering(gateway, reply)
        run_id = json.loads(run("replay", *flags, "--format", "json", status=status).stdout)["run_id"]
        return lambda address=f"/runs/{run_id}", **query: get(server, address, **query)

    return replayed


def test_every_pattern_can_be_reached(replayed, gateway):
    page = replayed(questions(gateway, 14, "{}"), lambda body: json.dumps({last_text(body): 1}))
    assert (len(page().rows), "4 more patterns" in page().text) == (14, True)


def test_a_worse_reply_says_why_and_the_counts_agree_with_the_list_and_with_sql(replayed, gateway, archive):
    judge = ranking(("Fair.", "Fine."), "Bad.")

    def reply(body):
        return (
            judge(body)
            if body["model"] == "judge"
            else ["Fair.", "Fine.", "Bad."][int(last_text(body)[-1]) % 3]
        )

    page = replayed(questions(gateway, 9, "Fair."), reply, "--model", "new", "--judge", "judge")
    assert "judged worse (model-labelled): A it is." in page(grade="worse").text
    for grade, count in archive.query(
        "SELECT rating, count(*) FROM replay_results WHERE rating NOTNULL GROUP BY 1"
    ).rows:
        assert f"{count} {grade}" in page().text
        assert f"{count} results" in page(grade=grade).text


def test_a_graded_reply_shows_its_scores(run_page):
    assert "graded worse: 1 → 0" in run_page(grade="worse").text


def test_what_a_window_dropped_stands_beside_the_reply(replayed, gateway):
    history = [traffic.user("My order is A-1234."), traffic.assistant("Noted."), traffic.user("Which order?")]
    calls = [traffic.chat(history, "A-1234.", upstream=gateway.url)]
    page = replayed(calls, lambda body: "No idea.", "--window", "sliding:1")
    assert "not sent user: My order is A-1234. assistant: Noted. sent as recorded 1 message" in page().text


def test_the_candidate_that_halted_is_named_with_the_cause(replayed, gateway):
    def reply(body):
        return refusal("The key has no such scope", 401) if body["model"] == "locked" else "Hello."

    page = replayed(questions(gateway, 3), reply, "--model", "open", "--model", "locked", status=1)
    assert re.search(r"locked: .* wants a key \(The key has no such scope\)", page().text)


def test_the_heading_gives_each_candidates_own_result(run_page):
    assert "Gate: fail for rash ✓ Gate: pass for steady" in run_page().text


def test_a_short_id_from_the_terminal_opens(archive, replayed, gateway, start):
    run_page = replayed([traffic.chat([traffic.user("hi")], upstream=gateway.url)], lambda body: "Hello.")
    sql = "SELECT run_id, conversation_id, call_id FROM replay_results JOIN calls USING (call_id)"
    [ids], server = archive.query(sql).rows, start("ui")
    for address in ("/calls", "/conversations"):
        for whole in ids[:2]:
            assert whole in get(server, address, q=whole[-12:], status=303).headers["Location"]
    assert "1 result," in run_page(call=ids[2][-12:]).text


def test_a_fork_is_shown_beside_its_recording_from_where_they_part(archive, start):
    def steps(tags, *replies):
        return [
            traffic.chat([traffic.user(f"step {n}")], reply, meta={"tags": tags})
            for n, reply in enumerate(replies)
        ]

    refund, replace = (traffic.assistant(None, ("1", name, {})) for name in ("refund", "replace"))
    fork = {"exec": "branch", "fork_of": "trunk", "fork_at": "1"}
    traffic.record(
        archive, steps({"exec": "trunk"}, "Hi.", refund, "Refunded.") + steps(fork, "Hi.", replace)
    )
    server = start("ui")

    [address] = get(server, "/runs").rows
    text = get(server, address).text

    assert "first took another action at step 2: refund no longer called" in text
    assert re.search(
        r"recorded · step 2 .* refund\({}\) fork · step 2 .* replace\({}\) .* Refunded. fork no step", text
    )
    assert "Hi." not in text


def test_a_following_run_updates_and_claims_no_end(archive, start, gateway, browser):
    traffic.record(archive, questions(gateway, 2))
    server = start("ui")
    with running("replay", "--follow", "--since", "2026-01-01") as replay:
        address = "/runs/" + replay.said(r"Run (\w+) starts")[1]
        with browser.new_page() as page:
            page.goto(server.url + address)
            page.get_by_text("following: 2 results so far").wait_for()
            assert page.locator("progress").get_attribute("value") is None
            page.get_by_role("searchbox").focus()
            traffic.record(archive, [traffic.chat([traffic.user("Late")], upstream=gateway.url)])
            page.locator(".models").get_by_role("link", name="3 same").wait_for()
