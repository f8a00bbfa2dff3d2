"""From a complaint to its cause: `why`, `diff`, `show` and `bisect`."""

import json
import re

import pytest
from aiohttp import web
from msgspec.structs import replace

from tapeduck.diagnose.explain.budget import token_budget
from tapeduck.diagnose.explain.inputs import diff_inputs
from tapeduck.diagnose.explain.tree import build_tree
from tapeduck.diagnose.explain.why import trace_fact
from tapeduck.diagnose.offline import check_calls
from tapeduck.store.selection import Selection
from tests.diagnose.chats import PROMPT, last
from tests.support.traffic import assistant, completion, record, system, user

META = {"conversation": "c1"}
SUMMARY = "The customer has an order, and asked several questions about it."


def opened(chats, meta=META):
    told = [PROMPT, user("My order number is A-1234.")]
    chats.send(told, "Thank you, I have noted it.", meta=meta(1) if callable(meta) else meta)
    return [*told, assistant("Thank you, I have noted it.")]


def tree_of(chats):
    return build_tree(chats.linked(), check_calls(chats.calls()))


def why(chats, text="a-1234"):
    return trace_fact(tree_of(chats), [text])


def test_a_fact_that_is_still_there_was_ignored(chats):
    chats.talk("Ann", 3, history=opened(chats), meta=META)
    trace = why(chats)
    assert (trace.verdict, trace.turn) == ("present", 4)
    assert trace.depth == pytest.approx((34 + 19) / sum(m.chars for m in chats.calls()[-1].messages))
    assert "ignored" in trace.conclusion
    assert why(chats, "B-99").verdict == "never_sent"


@pytest.mark.parametrize(
    ("meta", "cause"),
    [
        (META, "bug"),
        (META | {"window": {"strategy": "sliding", "max_messages": 5}}, "window"),
        (lambda n: META | {"code_version": "old" if n < 4 else "new"}, "code_change"),
    ],
)
def test_a_dropped_fact_has_a_turn_and_a_cause(chats, meta, cause):
    chats.talk("Ann", 5, history=opened(chats, meta), build=last(5), meta=meta)
    trace = why(chats)
    assert (trace.verdict, trace.turn, trace.call_id, trace.cause) == ("dropped", 4, chats.ids[3], cause)
    assert [bool(step.roles) for step in trace.steps] == [True] * 3 + [False] * 3
    assert why(chats, "Answer 2").cause == cause


def test_a_fact_on_a_losing_branch_was_lost_to_the_race(chats):
    history = chats.talk("Ann", 1, meta=META)
    chats.send([*history, user("My order is A-1234.")], "Noted.", duration_ms=15_000.0, meta=META)
    chats.talk("Ann", 3, history=history, meta=META)
    trace = why(chats)
    assert (trace.verdict, trace.cause, trace.finding.kind) == ("dropped", "bug", "lost_update")


def test_side_calls_and_sub_agents_are_not_the_last_turn(chats):
    history = chats.talk("Ann", 1, history=opened(chats), meta=META)
    chats.send([system("Search."), user(f"Find the depot: {history[-2]['content']}")], "Leeds.", meta=META)
    chats.send([user(f"Title for {history[-1]}")], "An order", meta=META | {"purpose": "title"})
    assert (why(chats).verdict, why(chats).call_id) == ("present", chats.ids[1])


def test_a_chained_request_holds_what_the_provider_does(chats):
    chats.respond(1, "My order is A-1234.", instructions="Mind rule 7.")
    chats.respond(2, "Which order?", previous_response_id="resp_1")
    assert (why(chats).verdict, why(chats, "rule 7").verdict) == ("present", "dropped")


@pytest.mark.parametrize("form", [system, user, assistant])
def test_a_summary_that_lost_the_fact_is_traced_to_its_call(archive, chats, run, form):
    history = chats.talk("Ann", 3, history=opened(chats), meta=META)
    writer = chats.send([user(f"Summarise: {history[1:5]}")], SUMMARY)
    chats.talk("Ann again", 2, history=[PROMPT, form(f"So far: {SUMMARY}"), *history[5:]], meta=META)
    record(archive, chats.exchanges)
    trace = json.loads(run("why", "c1", "A-1234", "--format", "json").stdout)
    assert (trace["verdict"], trace["turn"], trace["summary_call_id"]) == ("lost_in_summary", 5, writer)


def test_why_can_stop_at_a_call_and_admits_what_it_cannot_see(archive, chats, run):
    chats.talk("Ann", 4, history=opened(chats), build=last(5), meta=META)
    chats.talk("Bob", 1, meta={"conversation": "c2"})
    record(archive, [*chats.exchanges[:-1], replace(chats.exchanges[-1], tier="metadata")])
    assert "Dropped at turn 4" in run("why", "c1", "A-1234").stdout
    assert "Still present at turn 3" in run("why", chats.ids[2][-8:], "A-1234").stdout
    assert "not kept" in run("why", "c2", "order", status=3).stderr
    assert "No conversation or call" in run("why", "nope", "order", status=2).stderr


def test_the_tree_says_what_became_of_each_message(chats):
    foreign = chats.talk("Bob", 1, meta={"conversation": "other"})[1:]
    history = chats.talk("Ann", 2, meta=META)
    history = chats.talk("Ann", 1, history=[*history[:2], *history[3:], *foreign], meta=META)
    chats.talk("Ann again", 1, history=[PROMPT, system(SUMMARY), *history[-2:]], meta=META)
    tree = build_tree(chats.linked()[1:], check_calls(chats.calls()))
    columns = tree.cells(tree.path(tree.latest()))
    story = {line.text[:18]: [column.get(n) for column in columns] for n, line in enumerate(tree.lines)}
    assert story["Answer 1 for Ann, "] == ["reply", "sent", "dropped", "dropped"]
    assert story["Answer 1 for Bob, "] == [None, None, "foreign", "summarised"]
    assert story[PROMPT["content"][:18]] == ["sent"] * 4


def test_show_prints_each_message_of_a_conversation_once(archive, chats, run):
    history = chats.talk("Ann", 2, meta=META)
    chats.send(history[:-1], "Another \x1b[2J answer", meta=META)
    chats.talk("Ann", 2, history=history, build=last(5), meta=META)
    record(archive, chats.exchanges)
    shown = run("show", "c1").stdout
    assert [shown.count(f"Question {n} from Ann") for n in (1, 2, 3, 4)] == [1, 1, 1, 1]
    assert re.search(r"│ turn 2 .* regeneration", shown)
    assert "- lost 2 messages: #1–#2" in shown
    assert "error history_clipped" in shown
    assert "\x1b" not in shown


def test_show_gives_a_call_its_budget_and_fingerprint(archive, chats, run):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    params = {"max_tokens": 500, "tools": [{"type": "function", "function": {"name": "find"}}]}
    chats.send([system("rule " * 400), user("word " * 200), picture], "Fine.", params=params)
    (call,) = chats.calls()
    budget = token_budget(replace(call, input_tokens=None), 4000)
    assert (budget.system, budget.images, budget.reserve, budget.is_counted) == (500, 800, 500, False)
    assert budget.free == 4000 - 500 - 500 - 800 - budget.tools - budget.history
    assert token_budget(replace(call, input_tokens=3000), None).input == 3000
    record(archive, chats.exchanges)
    shown = run("show", call.call_id).stdout
    assert call.request_sha256 in shown
    assert "of a window of 128,000" in shown


def test_diff_aligns_messages_and_lists_settings(archive, chats, run):
    tools = [{"type": "function", "function": {"name": name}} for name in ("find", "refund")]
    old = [system("It is noon."), user("a"), assistant("b"), user("c"), assistant("d"), user("e")]
    new = [system("It is night."), *old[3:], assistant("f"), user("g")]
    chats.send(
        old, "f", params={"seed": 1, "tools": tools}, meta={"code_version": "v1", "state": {"a": {"b": 1}}}
    )
    chats.send(
        new,
        "h",
        params={"seed": 1, "tools": tools[:1]},
        meta={"code_version": "v2", "state": {"a": {"b": True}}},
    )
    diff = diff_inputs(*chats.calls())
    assert [pair.change for pair in diff.messages] == [
        "changed",
        *["removed"] * 2,
        *["same"] * 3,
        "added",
        "added",
    ]
    assert [pair.second for pair in diff.messages if pair.is_reply] == [4]
    assert [setting.name for setting in diff.settings] == [
        "code_version",
        "state.a.b",
        "tools",
        "tools.refund",
    ]
    record(archive, chats.exchanges)
    assert "B: It is night." in run("diff", *chats.ids).stdout
    assert "identical" in run("diff", chats.ids[0], chats.ids[0]).stdout
    assert json.loads(run("diff", *chats.ids, "--format", "json").stdout)["messages"][1]["first_text"] == "a"


async def recall(request, seen):
    """A model that knows just what it is sent."""
    found = re.search(r"A-\d+", seen.body.decode())
    return web.json_response(completion(f"It is {found[0]}." if found else "I do not know."))


def test_bisect_finds_the_turn_in_few_calls(archive, chats, gateway, run):
    gateway.answer = recall
    chats.talk("Ann", 63, history=opened(chats), build=last(41), meta=META)
    record(archive, chats.exchanges)
    command = ["bisect", "c1", "--expect", "A-1234", "--upstream", gateway.url]
    result = json.loads(run(*command, "--ask", "Which order?", "--format", "json").stdout)
    assert (result["verdict"], result["last_right"]["turn"], result["first_wrong"]["turn"]) == (
        "found",
        21,
        22,
    )
    assert len(gateway.seen) == 2 + 6 + 4
    assert {(seen.json["temperature"], seen.json["messages"][-1]["content"]) for seen in gateway.seen} == {
        (0, "Which order?")
    }
    assert "wrong from turn 22" in run(*command).stdout
    assert gateway.seen[-1].json["messages"][-1]["content"] == "Question 64 from Ann, about an order"
    assert archive.count(Selection()) == 64


def test_bisect_concludes_nothing_without_a_steady_boundary(archive, chats, gateway, run):
    async def wavering(request, seen):
        return await recall(request, seen) if len(gateway.seen) < 4 else web.json_response(completion("Hm."))

    gateway.answer = wavering
    chats.talk("Ann", 2, history=opened(chats), build=last(3), meta=META)
    record(archive, chats.exchanges)
    command = ["bisect", "c1", "--upstream", gateway.url, "--expect"]
    assert "did not hold" in run(*command, "A-1234", status=3).stderr
    assert "already wrong" in run(*command, "A-1234", status=3).stderr
    assert "nothing to find" in run(*command, "Hm", status=3).stderr
    assert "not a regular expression" in run(*command, "(", status=2).stderr
