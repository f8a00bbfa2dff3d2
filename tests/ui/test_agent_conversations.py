"""Agents' conversations, on the page and in `show`."""

import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from tapeduck.cli.main import cli
from tapeduck.diagnose.explain.asides import asides_of
from tapeduck.diagnose.explain.loading import load_tree
from tapeduck.diagnose.explain.tree import build_tree
from tapeduck.ui import chat
from tapeduck.wire.blocks import spelled_out
from tests.ui import agents
from tests.ui.support import get, turns_of


@pytest.fixture
def conversation(agent_site):
    return lambda name, **query: get(agent_site.server, "/conversation", id=name, **query)


@pytest.fixture
def show(agent_site, run):
    return lambda *arguments: run("show", *arguments, *agent_site.flags).stdout


def test_equal_results_in_a_chain_are_both_shown(conversation, show):
    _, second, third = turns_of(conversation("chain"))
    assert re.search(r'tool result lock_door .*"ok": true', second.text)
    assert re.search(r'tool result lock_gate .*"ok": true', third.text)
    assert re.findall(r'tool result (\w+) → {"ok":true}', show("chain")) == ["lock_door", "lock_gate"]


def test_a_chained_calls_own_page_names_the_tool_of_its_result(agent_site):
    assert "tool result lock_gate" in get(agent_site.server, f"/calls/{agent_site.ids['chain'][2]}").text


def test_text_that_looks_like_a_tool_call_stays_text(conversation, show, agent_site):
    page = conversation("pretence")
    assert re.findall(r"<b>tool call</b> <code>(\w+)", page.html) == ["list_files"]
    assert re.search(r'<p class="said[^>]*>I could run this:\n→ delete_all\(', page.html)
    for shown in (show("pretence"), show(*agent_site.ids["pretence"])):
        assert re.findall(r"tool call +(\w+)\(", shown) == ["list_files"]
        assert "→ delete_all(" in shown


def test_parallel_results_are_named_by_their_calls_in_any_order(conversation, agent_site):
    for page in (conversation("parallel"), get(agent_site.server, f"/calls/{agent_site.ids['parallel'][1]}")):
        found = re.findall(r"tool result (\w+) \(city: (\w+)\) (\w+) \3 (\w)", page.text)
        assert found == [("clock", "Lima", "noon", "b"), ("weather", "Oslo", "sleet", "a")]


def test_escaped_letters_are_readable_and_can_be_followed(conversation, show):
    page = conversation("escaped", fact="müller")
    assert "<mark>Müller</mark>" in page.html
    assert "Still present at turn 2" in page.text
    for text in (page.text, show("escaped")):
        assert "Zürich" in text
        assert "\\u00" not in text


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (r'{"a": "\u00fc \ud83e\udd86", "n": 1.10}', '{"a": "ü 🦆", "n": 1.10}'),
        (r'["\\u00fc", "\u0022", "\u001b", "\u202e"]', None),
        (r'In Python, write "\u00fc".', None),
    ],
)
def test_only_letters_in_json_are_spelled_out(written, shown):
    assert spelled_out(written) == (shown or written)


def test_each_turn_has_its_tokens_and_cost_and_the_costliest_is_named(conversation, show):
    page = conversation("costly")
    cheap, dear = turns_of(page)
    assert "12 in, 5 out $0.00008" in cheap.text
    assert "90,000 in, 1,500 out $0.2400" in dear.text
    assert "costliest: turn 2, $0.2400" in page.text
    assert "90,000 in  1,500 out  $0.240000" in show("costly")


def test_reasoning_is_folded_and_a_refusal_is_labelled(conversation):
    assert re.search(
        r'<details class="fold reasoning">.*?Perhaps a quince', conversation("thinker").html, re.S
    )
    assert "refusal Not burglary." in conversation("refuser").text


def test_a_cut_reply_and_further_choices_are_shown(conversation, agent_site):
    for page in (conversation("choices"), get(agent_site.server, f"/calls/{agent_site.ids['choices'][0]}")):
        assert "Once upon a another choice assistant Long ago in The reply was cut at its limit" in page.text


def test_only_an_inline_picture_is_loaded_and_from_the_archive(conversation, agent_site):
    (turn,) = turns_of(conversation("pictures"))
    assert f"image/png {len(agents.PNG)} B image/svg+xml 41 B" in turn.text
    assert "image http://127.0.0.1:9/planted.png not loaded" in turn.text
    (address,) = re.findall(r'<img src="([^"]+)"', turn.html)
    image = get(agent_site.server, address)
    assert (image.body, image.headers["Content-Type"]) == (agents.PNG, "image/png")
    assert "no such image" in get(agent_site.server, address + "0", status=404).text


def test_side_calls_and_sub_agents_nest_under_their_turn(conversation, agent_site):
    page = conversation("boss")
    first, *later = turns_of(page)
    assert len(later) == 2
    assert "Branches" not in page.html
    nested = re.findall(r'<section class="step" id="call-([^"]+)"', first.html)
    assert nested == [agent_site.ids[name] for name in ("guard", "buyer", "clerk", "buyer again")]
    assert re.findall(r'"nested">\s*<summary>\s*<b>([^<]+)', first.html) == ["side call", *["sub-agent"] * 2]
    assert "sub-agent 3 calls 36 in, 15 out" in first.text
    assert "user Find me a tent." in first.text.partition("side call")[0]


@pytest.mark.parametrize("query", [{"fact": "three tents"}, {"at": "clerk"}])
def test_a_link_into_a_sub_agent_opens_it_within_the_conversation(conversation, agent_site, query):
    page = conversation("boss", **{name: agent_site.ids.get(value, value) for name, value in query.items()})
    assert len(turns_of(page)) == 3
    assert re.findall(r'<details class="nested"( open)?>', page.html) == ["", " open", " open"]


def test_a_timeline_shows_where_an_answers_time_and_money_went(conversation):
    first, second, third = (turn.text for turn in turns_of(conversation("boss")))
    assert "timeline" not in first + third
    assert "timeline 6 calls 4.6 s $0.00048 ↳ side call 100 ms $0.00008 turn 1 100 ms" in second
    assert second.endswith("turn 2 100 ms $0.00008 between calls, in the app and its tools 4.0 s")


def test_show_nests_them_too_and_draws_no_branch(show):
    shown = show("boss")
    assert "│" not in shown
    assert re.findall(r"^([ ┊]*(?:turn \d|side call|sub-agent(?:, call \d)?))", shown, re.M) == [
        "turn 1",
        "  ┊ side call",
        "  ┊ sub-agent, call 1",
        "  ┊   ┊ sub-agent",
        "  ┊ sub-agent, call 2",
        "turn 2",
        "turn 3",
    ]


@pytest.mark.parametrize("callers", [{"buyer": "clerk"}, {"guard": "guard"}, {"guard": None, "buyer": None}])
@pytest.mark.parametrize("has_turns", [True, False])
def test_broken_links_hide_no_call(callers, has_turns):
    calls = {name: call for name, call in agents.delegation().items() if call.conversation_id == "boss"}
    for name, caller in callers.items():
        calls[name] = replace(calls[name], caller_call_id=caller and calls[caller].call_id)
    kept = [call for call in calls.values() if has_turns or call.turn is None]
    tree = build_tree(kept)
    asides = asides_of(tree)
    views = chat.turn_views(tree, asides, chat.branch_through(tree, None, asides))
    shown = [inner.turn.call.call_id for view in views for inner in view.with_nested()]
    assert sorted(shown) == sorted(call.call_id for call in kept)


def test_a_flattened_history_shows_what_is_new_and_loses_only_what_is_gone(conversation, show):
    page = conversation("flat")
    turns = turns_of(page)
    said = [re.findall(r'<p class="said[^>]*>(Human[^<]*)', turn.html) for turn in turns[1:]]
    assert said == [["Human: yes\nAI:"], ["Human: yes\nAI:"], ["Human: A map.\nAI:"]]
    assert ["no longer sent" in turn.text for turn in turns] == [False, False, False, True]
    assert 'class="quoted"' in page.html
    assert re.findall(r"- lost \d messages: (.*)", show("flat")) == ["#0–#3"]


@pytest.mark.parametrize(
    ("name", "asides"),
    [
        ("flat", set()),
        ("smol_toolcalling", set()),
        ("oa_astool", {"sub-agent"}),
        ("oa_guardrail", {"side call"}),
    ],
)
def test_real_apps_that_lose_nothing_are_one_branch_with_no_loss(archive, framework_runs, name, asides):
    Path("calls.jsonl").write_text(
        "".join(json.dumps(one["call"]) + "\n" for one in framework_runs[name]["calls"])
    )
    cli.main(["import", "calls.jsonl"], standalone_mode=False)
    (longest,) = archive.query("SELECT arg_max(conversation_id, calls) FROM conversations").rows[0]
    tree = load_tree(archive, longest)
    path = chat.branch_through(tree, None)
    assert path == [at for at, turn in enumerate(tree.turns) if turn.relation != "side"]
    assert len(path) >= 8
    assert not any(tree.turns[at].dropped or tree.turns[at].replaced for at in path)
    assert {aside.name for group in asides_of(tree).values() for aside in group} == asides
