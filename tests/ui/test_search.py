"""One search, on the page and in `calls` and `show`."""

import re

import pytest

from tests.ui.support import get


@pytest.mark.parametrize(
    ("text", "name", "place"),
    [
        ("QUINCE", "thinker", "reasoning"),
        ("medlar", "thinker", "output of code_interpreter"),
        ("burglary", "refuser", None),
        ("long ago", "choices", "reply"),
        ("müller", "escaped", "tool"),
        ("århus", "unanswered", None),
    ],
)
def test_any_part_is_found_and_followed_into_the_conversation(agent_site, text, name, place):
    server, marked = agent_site.server, re.compile(f"<mark>{text}</mark>", re.IGNORECASE)
    listed = get(server, "/calls", q=text)
    (row,) = listed.rows
    assert agent_site.ids[name][-1] in row
    call = get(server, row)
    ways = [call.links("/conversation?")[0], *listed.links("/conversation?")]
    for page in (
        listed,
        call,
        *(get(server, way) for way in ways + get(server, "/conversations", q=text).rows),
    ):
        assert marked.search(page.html)
    assert re.findall(r'<div class="faint"><i>([^<]+)', listed.html) == ([place] if place else [])


def test_part_of_a_word_is_not_called_never_sent(agent_site):
    page = get(agent_site.server, "/conversation", id="escaped", fact="müll")
    assert "<mark>Müll</mark>er" in page.html
    assert "Never sent" not in page.text
    assert "Never sent" in get(agent_site.server, "/conversation", id="escaped", fact="Meier").text


def test_a_match_in_reasoning_is_unfolded_and_is_not_called_lost(agent_site):
    page = get(agent_site.server, "/conversation", id="thinker", fact="quince")
    assert '<details class="fold reasoning" open>' in page.html
    assert "Found in 1 call, first in this reasoning" in page.text
    assert "Never sent" not in page.text


@pytest.mark.parametrize("kind", ["call id", "short id", "response id", "request id"])
def test_an_id_finds_its_call_on_the_page(agent_site, kind):
    (call_id,) = agent_site.ids["thinker"]
    text = {"call id": call_id, "short id": call_id[-12:], "response id": "resp_t", "request id": "req_77aa"}[
        kind
    ]
    assert get(agent_site.server, "/calls", q=text).rows == [f"/calls/{call_id}"]
    (row,) = get(agent_site.server, "/conversations", q=text).rows
    assert row == f"/conversation?id=thinker&at={call_id}#call-{call_id}"
    assert call_id in get(agent_site.server, f"/calls/{text}").text


def test_calls_and_show_find_the_same(agent_site, run):
    (call_id,) = agent_site.ids["thinker"]
    assert "reasoning: Perhaps a quince." in run("calls", "quince", *agent_site.flags).stdout
    assert call_id[-12:] in run("calls", "req_77aa", *agent_site.flags).stdout
    for wanted in ("resp_t", "medlar"):
        shown = run("show", wanted, *agent_site.flags).stdout
        assert call_id in shown
        assert re.search(
            r"reasoning +Perhaps a quince.*tool result +code_interpreter → .*medlar", shown, re.S
        )


@pytest.mark.parametrize(
    ("wanted", "words"),
    [("chatcmpl-1", "Several calls have the id"), ("Please refund", "40 conversations hold")],
)
def test_show_does_not_guess_among_several(agent_site, run, wanted, words):
    assert words in run("show", wanted, *agent_site.flags, status=2).stderr
