"""What providers and their clients do to a history, which is no fault, and what they refuse, which is."""

from datetime import timedelta

import pytest

from tapeduck.diagnose.explain.tree import build_tree
from tapeduck.diagnose.explain.why import trace_fact
from tapeduck.diagnose.offline import check_calls
from tests.diagnose.chats import PROMPT
from tests.support import traffic
from tests.support.traffic import assistant, user

ORDER = user("My order is B-7731, a pair of panniers.")
USE = {"type": "tool_use", "id": "t1", "name": "track", "input": {"order": 7}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "in Leeds"}
BLOCK = {"type": "compaction", "content": "The customer ordered panniers."}


def text(words):
    return {"type": "text", "text": words}


def said(*blocks, role="assistant"):
    return {"role": role, "content": list(blocks)}


def post(chats, path, request, reply, **fields):
    moment = traffic.EPOCH + timedelta(seconds=5 * len(chats.exchanges))
    chats.exchanges.append(traffic.exchange(request, reply, path=path, at=moment, **fields))


def claude(chats, messages, *blocks, meta=None, usage=None, stop="end_turn", refusal=None, **request):
    reply = said(*blocks) | {"stop_reason": stop, "usage": usage or {"input_tokens": 30, "output_tokens": 9}}
    reply = {"type": "error", "error": {"message": refusal}} if refusal else reply
    request = {"model": "claude-haiku-4-5", "max_tokens": 900, "messages": messages, **request}
    post(chats, "/v1/messages", request, reply, meta=meta, status=400 if refusal else 200)


def why(chats, fact):
    return trace_fact(build_tree(chats.linked(), check_calls(chats.calls())), [fact])


@pytest.mark.parametrize("keeps_older", [False, True])
def test_anthropics_compaction_is_a_summary(chats, meta, keeps_older):
    history = [ORDER, assistant("I have found it."), user("When will it come?")]
    claude(chats, history[:1], text("I have found it."), meta=meta)
    claude(chats, history, BLOCK, text("It comes on Tuesday morning."), meta=meta)
    after = [said(BLOCK, text("It comes on Tuesday morning.")), user("Which order is that?")]
    claude(chats, (history if keeps_older else []) + after, text("Your panniers."), meta=meta)
    assert (chats.parents(), chats.found()) == ([None, 0, 1], [])
    trace = why(chats, "B-7731")
    assert (trace.verdict, trace.call_id, trace.summary_call_id) == (
        "lost_in_summary",
        chats.ids[2],
        chats.ids[1],
    )


@pytest.mark.parametrize("keeps_questions", [False, True])
def test_openais_compaction_is_a_summary_that_cannot_be_read(chats, meta, keeps_questions):
    history = [ORDER, assistant("Answer 1"), user("When will the parcel come?"), assistant("Answer 2")]
    chats.respond(1, history[:1], meta=meta)
    chats.respond(2, history[:3], meta=meta)
    kept = [
        *(history[2:3] if keeps_questions else []),
        {"type": "compaction", "id": "c1", "encrypted_content": "x"},
    ]
    chats.send([], "")
    moment = chats.exchanges.pop().started_at
    request, reply = {"model": "gpt-4o", "input": history}, {"object": "response.compaction", "output": kept}
    chats.exchanges.append(
        traffic.exchange(request, reply, path="/v1/responses/compact", at=moment, meta=meta)
    )
    chats.respond(3, [*kept, user("Which order is that?")], meta=meta)
    assert (chats.parents(), chats.found()) == ([None, 0, 1, 1], [])
    assert [call.turn for call in chats.linked()] == [1, 2, None, 3]
    assert why(chats, "B-7731").verdict == "unknown"


def test_a_request_may_hold_nothing_but_a_compaction(chats):
    meta = {"conversation": "c"}
    chats.respond(1, [ORDER], meta=meta)
    chats.respond(2, [ORDER, assistant("Answer 1"), user("When will the parcel come?")], meta=meta)
    chats.respond(3, [{"type": "compaction", "id": "c1", "encrypted_content": "x"}], meta=meta)
    assert (chats.parents(), why(chats, "B-7731").verdict) == ([None, 0, 1], "unknown")


def test_a_chained_tool_result_is_linked_after_a_history_that_was_rewritten(chats):
    made = {"type": "function_call", "call_id": "call_1", "name": "find", "arguments": "{}"}
    chats.respond(1, [ORDER], meta={"conversation": "c"})
    history = [ORDER, assistant("Other words"), user("When will the parcel come?")]
    chats.respond(2, history, meta={"conversation": "c"}, output=[made])
    result = {"type": "function_call_output", "call_id": "call_1", "output": "On Friday"}
    chats.respond(3, [result], meta={"conversation": "c"}, previous_response_id="resp_2")
    assert chats.parents() == [None, 0, 1]


def test_a_clip_after_an_old_compaction_is_still_found(chats):
    meta, item = {"conversation": "c"}, {"type": "compaction", "id": "c1", "encrypted_content": "x"}
    history = [
        ORDER,
        assistant("Answer 1"),
        user("When will it come?"),
        assistant("Answer 2"),
        user("By van?"),
    ]
    chats.respond(1, [item, *history[:1]], meta=meta)
    chats.respond(2, [item, *history[:3]], meta=meta)
    chats.respond(3, [item, *history[2:]], meta=meta)
    assert chats.found() == [(2, "history_clipped", "error")]


@pytest.mark.parametrize(
    ("tokens", "blocks", "kinds"),
    [
        (230_000, [], []),
        (195_000, [USE | {"type": "server_tool_use"}], []),
        (195_000, [], ["window_pressure"]),
    ],
)
def test_usage_that_is_summed_over_steps_is_not_the_size_of_the_context(chats, tokens, blocks, kinds):
    claude(chats, [ORDER], *blocks, text("Found."), usage={"input_tokens": tokens, "output_tokens": 9})
    assert [kind for _, kind, _ in chats.found()] == kinds


def test_a_paused_turn_is_continued(chats, meta):
    searching = [text("I will look that order up."), USE | {"type": "server_tool_use"}]
    claude(chats, [ORDER], *searching, stop="pause_turn", meta=meta)
    claude(chats, [ORDER, said(*searching)], text("It is in Leeds."), meta=meta)
    claude(
        chats,
        [ORDER, said(*searching), assistant("It is in Leeds."), user("Thanks")],
        text("Bye."),
        meta=meta,
    )
    assert (chats.parents(), chats.found()) == ([None, 0, 1], [])


@pytest.mark.parametrize(("status", "kinds"), [("running", []), ("completed", ["tool_pairing"])])
def test_only_a_running_tool_may_answer_again(chats, status, kinds):
    wait = USE | {"id": "t2", "name": "wait"}
    history = [ORDER, said(USE), said(RESULT | {"status": status}, role="user")]
    claude(chats, history[:1], USE)
    claude(chats, history, wait)
    results = said(
        RESULT | {"tool_use_id": "t2", "content": ""}, RESULT | {"content": "in York"}, role="user"
    )
    claude(chats, [*history, said(wait), results], text("It is in York."))
    assert [kind for _, kind, _ in chats.found()] == kinds


@pytest.mark.parametrize(
    ("arguments", "kinds"),
    [({"full": False, "order": 7}, []), ({"full": False, "order": 8}, ["history_rewritten"])],
)
def test_a_tool_call_may_come_back_with_its_defaults(chats, meta, arguments, kinds):
    history = [ORDER, said(USE | {"input": arguments}), said(RESULT, role="user")]
    claude(chats, history[:1], USE, meta=meta)
    claude(chats, history, text("It is in Leeds."), meta=meta)
    claude(chats, [*history, assistant("It is in Leeds."), user("Thanks")], text("Bye."), meta=meta)
    assert chats.parents() == [None, 0, 1]
    assert [kind for _, kind, _ in chats.found()] == kinds


def test_reasoning_comes_back_as_text_after_a_change_of_provider(chats, meta):
    thought = {"type": "thinking", "thinking": "The order is known.", "signature": "s"}
    claude(chats, [ORDER], thought, text("I have found your order."), meta=meta)
    chats.send(
        [ORDER, assistant("The order is known.\nI have found your order."), user("And?")],
        "Soon.",
        at=20,
        meta=meta,
    )
    assert chats.parents() == [None, 0]
    assert {severity for *_, severity in chats.found()} <= {"info"}


def test_a_developer_item_at_the_end_may_add_tools(chats, meta):
    more = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "function", "name": "refund"}],
    }
    history = [PROMPT, ORDER, assistant("Answer 1"), user("Refund it, please."), more]
    chats.respond(1, history[:2], meta=meta)
    chats.respond(2, history, meta=meta)
    chats.respond(3, [*history, assistant("Answer 2"), user("Thanks")], meta=meta)
    assert (chats.parents(), chats.found()) == ([None, 0, 1], [])


@pytest.mark.parametrize(
    ("thinking", "sent_back", "refusal", "found"),
    [
        ("", "", None, []),
        ("", None, None, [(1, "reasoning_dropped", "info")]),
        ("", None, "Expected `thinking`, but found `tool_use`", [(1, "reasoning_dropped", "error")]),
        ("Track it.", "", "`thinking` blocks cannot be modified", [(1, "reasoning_dropped", "error")]),
    ],
)
def test_thinking_must_come_back_as_it_was_even_if_it_is_only_a_signature(
    chats, thinking, sent_back, refusal, found
):
    thought = {"type": "thinking", "thinking": thinking, "signature": "s"}
    claude(chats, [ORDER], thought, USE)
    again = [] if sent_back is None else [thought | {"thinking": sent_back}]
    claude(chats, [ORDER, said(*again, USE), said(RESULT, role="user")], text("In Leeds."), refusal=refusal)
    assert chats.found() == found


def test_text_before_a_tool_result_that_the_provider_refuses(chats):
    claude(chats, [ORDER], USE)
    refusal = "messages.2: a `tool_result` block must come first"
    claude(chats, [ORDER, said(USE), said(text("Be brief."), RESULT, role="user")], refusal=refusal)
    assert chats.found() == [(1, "tool_pairing", "error")]


def test_a_new_thinking_budget_is_the_apps_cache_miss(chats):
    history = []
    for number, (budget, cached) in enumerate([(1024, 0), (1024, 3000), (2048, 0)]):
        history.append(user(f"Question {number}"))
        usage = {
            "input_tokens": 3100 - cached + number,
            "cache_read_input_tokens": cached,
            "output_tokens": 9,
        }
        claude(
            chats,
            history[:],
            text(f"Answer {number}"),
            usage=usage,
            thinking={"type": "enabled", "budget_tokens": budget},
        )
        history.append(assistant(f"Answer {number}"))
    [finding] = check_calls(chats.calls())
    assert (finding.kind, finding.call_id) == ("cache_break", chats.ids[2])
    assert "thinking settings" in finding.detail
    assert "provider" not in finding.detail


def test_check_keeps_what_was_found_from_a_signature_alone(archive, chats, run):
    claude(chats, [ORDER], {"type": "thinking", "thinking": "", "signature": "s"}, USE)
    claude(chats, [ORDER, said(USE), said(RESULT, role="user")], text("In Leeds."))
    traffic.record(archive, chats.exchanges)
    assert "reasoning_dropped" in run("check").stdout


def test_an_old_result_whose_id_changes_is_found_though_the_history_only_grew(chats, meta):
    claude(chats, [ORDER], USE, meta=meta)
    claude(chats, [ORDER, said(USE), said(RESULT, role="user")], text("In Leeds."), meta=meta)
    renamed = said(RESULT | {"tool_use_id": "t9"}, role="user")
    claude(chats, [ORDER, said(USE), renamed, assistant("In Leeds."), user("Good.")], text("Bye."), meta=meta)
    assert chats.found() == [(2, "tool_pairing", "error")]
