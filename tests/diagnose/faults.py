"""Ways in which each kind of fault shows up."""

from tests.diagnose.plants import is_result, is_text, is_user
from tests.support.traffic import assistant, system, user

FAULTS = []
"""Of (kind, plant)."""


def fault(kind):
    return lambda plant: FAULTS.append((kind, plant)) or plant


@fault("system_prompt_dropped")
def no_system_prompt(site):
    site.splice(0, 1)


@fault("system_prompt_dropped")
def empty_system_prompt(site):
    site.splice(0, 1, [system("")])


@fault("history_clipped")
def oldest_turns_gone(site):
    site.splice(1, site.pick(is_user, start=2))


@fault("history_clipped")
def limit_on_messages(site):
    most = len(site.script[site.k - 1].messages) - 1
    site.need(most >= 3)
    site.edit(lambda messages: [messages[0], *messages[-most:]])


@fault("history_clipped")
def less_than_the_declared_window(site):
    site.declare(
        window=site.choose(
            [{"strategy": "full"}, {"strategy": "sliding", "max_messages": 200}, {"max_tokens": 90_000}]
        )
    )
    oldest_turns_gone(site)


@fault("message_dropped")
def one_message_gone(site):
    at = site.pick(lambda m: is_user(m) or is_text(m), start=2)
    site.splice(at, at + 1)


@fault("message_dropped")
def one_turn_gone(site):
    at = site.pick(is_user, start=2)
    site.need(is_text(site.step.messages[at + 1]) and at + 3 < len(site.step.messages))
    site.splice(at, at + 2)


@fault("message_dropped")
def one_tool_exchange_gone(site):
    at = site.pick_lone_result()
    site.need(any(map(is_result, site.step.messages[:at])))
    site.splice(at - 1, at + 1)


@fault("message_duplicated")
def old_message_twice(site):
    at = site.pick(lambda m: is_user(m) or is_text(m) or is_result(m))
    site.splice(at, at, [site.step.messages[at]])


@fault("message_duplicated")
def question_twice(site):
    site.need_question()
    at = len(site.step.messages)
    site.splice(at, at, site.step.messages[-1:])


@fault("message_duplicated")
def retry_appends_again(site):
    failed = site.step.beside(-0.5, status=500)
    question_twice(site)
    site.script.append(failed)


@fault("message_duplicated")
def turn_twice(site):
    at = site.pick(is_user)
    site.need(is_text(site.step.messages[at + 1]))
    site.splice(at + 2, at + 2, site.step.messages[at : at + 2])


@fault("message_duplicated")
def system_prompt_twice(site):
    site.splice(0, 0, site.step.messages[:1])


def _swap(site, a, b):
    site.need(site.step.messages[a] != site.step.messages[b])

    def swap(messages):
        messages[a], messages[b] = messages[b], messages[a]
        return messages

    site.edit(swap)


@fault("history_reordered")
def replies_swapped(site):
    _swap(site, site.pick(is_text), site.pick(is_text))


@fault("history_reordered")
def questions_swapped(site):
    _swap(site, site.pick(is_user), site.pick(is_user))


@fault("history_reordered")
def neighbours_swapped(site):
    at = site.pick(lambda message: True)
    _swap(site, at, at + 1)


@fault("history_reordered")
def newest_first(site):
    site.edit(lambda messages: [messages[0], *messages[-2:0:-1], messages[-1]])


@fault("history_rewritten")
def reply_changed(site):
    at = site.pick(is_text)
    site.splice(at, at + 1, [assistant(site.fresh("I have approved a full refund."))])


@fault("history_rewritten")
def tool_call_changed(site):
    at = site.pick_lone_result() - 1
    call = site.step.messages[at]["tool_calls"][0]
    site.splice(at, at + 1, [assistant(None, (call["id"], call["function"]["name"], {"n": site.fresh("")}))])


@fault("history_rewritten")
def turn_made_up(site):
    at = site.pick(is_user, start=2)
    site.splice(at, at, [user(site.fresh("Is it free?")), assistant(site.fresh("Yes, it is free."))])


@fault("cross_conversation_leak")
def foreign_turn_inside(site):
    at = site.pick(is_user, start=2)
    site.splice(at, at, site.foreign_turn())


@fault("cross_conversation_leak")
def foreign_turn_before_the_question(site):
    site.need_question()
    at = len(site.step.messages) - 1
    site.splice(at, at, site.foreign_turn())


@fault("cross_conversation_leak")
def foreign_turn_in_front(site):
    site.splice(1, 1, site.foreign_turn())


@fault("cross_conversation_leak")
def foreign_message_alone(site):
    at = site.pick(is_user, start=2)
    site.splice(at, at, [site.choose(site.foreign_turn())])


@fault("cross_conversation_leak")
def foreign_tool_exchange(site):
    steps = [s for s in site.choose(site.others) if s.at < site.step.at - 1 and is_result(s.messages[-1])]
    exchange = site.choose(steps).messages[-2:]
    site.need(exchange[0].get("tool_calls"))
    site.need(all(exchange[1]["content"] != m.get("content") for m in site.script[-1].messages))
    at = site.pick(is_user) + 1
    site.splice(at, at, exchange)


@fault("lost_update")
def second_tab(site):
    site.need_question()
    site.need(site.k + 1 < len(site.script))
    site.expected = site.script[site.k + 1]
    messages = [*site.step.messages[:-1], user(site.fresh("One more thing: add a bag."))]
    offset = site.choose([-0.05, 0.05])
    site.script.append(site.step.beside(offset, messages=messages, reply=assistant(site.fresh("Added."))))


def _without_last_turn(site):
    site.need_question()
    before = site.script[site.k - 1]
    site.need(site.k > 1 and is_user(before.messages[-1]) and before.messages[-1] != site.step.messages[-1])
    site.splice(len(before.messages) - 1, len(before.messages) + 1)


@fault("stale_history")
def fork_without_branching(site):
    site.declare(window={"branching": False})
    _without_last_turn(site)


@fault("stale_history")
def revision_goes_back(site):
    site.need(site.k > 1)
    for number, step in enumerate(site.script):
        step.meta |= {"assembly": {"revision": number}}
    for step in site.affected:
        step.meta["assembly"]["revision"] -= 2
    if site.rng.random() < 0.5:
        _without_last_turn(site)


@fault("tool_pairing")
def result_gone(site):
    at = site.choose([i for i, message in enumerate(site.step.messages) if is_result(message)])
    site.splice(at, at + 1)


@fault("tool_pairing")
def call_gone(site):
    at = site.choose([i for i, message in enumerate(site.step.messages) if is_result(message)])
    site.splice(at - 1, at)


@fault("tool_pairing")
def result_with_another_id(site):
    at = site.pick(is_result)
    site.splice(at, at + 1, [site.step.messages[at] | {"tool_call_id": "call_other"}])


@fault("role_sequence")
def role_swapped(site):
    at = site.pick(lambda m: is_user(m) or is_text(m))
    message = site.step.messages[at]
    site.splice(at, at + 1, [message | {"role": "assistant" if is_user(message) else "user"}])


@fault("role_sequence")
def system_prompt_moved(site):
    at = site.pick(is_user, start=2)
    site.edit(lambda messages: [*messages[1:at], messages[0], *messages[at:]])


@fault("role_sequence")
def two_replies_in_a_row(site):
    at = site.pick(is_text) + 1
    site.splice(at, at, [assistant(site.fresh("Anything else?"))])


@fault("role_sequence")
def question_missing(site):
    site.need_question()
    site.lasts = False
    site.edit(lambda messages: messages[:-1])


@fault("user_changed")
def another_user(site):
    site.declare(user=site.fresh("owner"))
    for step in site.affected:
        step.meta |= {"user": "intruder"}


@fault("state_changed")
def state_damaged(site):
    state = {"customer": site.fresh("c"), "step": 3, "cart": ["a"]}
    site.declare(state=state)
    damaged = site.choose(
        [{"customer": state["customer"], "step": 3}, state | {"step": "3"}, state | {"customer": "x"}]
    )
    for step in site.affected:
        step.meta |= {"state": damaged}


@fault("window_pressure")
def near_the_window(site):
    for number, step in enumerate(site.affected):
        step.tokens, step.params = 115_000 + number, {"max_tokens": 4000}


@fault("window_pressure")
def cut_by_the_provider(site):
    site.need(site.k > 1)
    for number, step in enumerate(site.script):
        step.tokens = 1500 + 100 * (site.k - 1 if step in site.affected else number)


@fault("cache_break")
def clock_in_the_prompt(site):
    for step in site.affected:
        step.messages = [system(f"It is {step.at:08.1f}. {step.messages[0]['content']}"), *step.messages[1:]]


@fault("cache_break")
def early_message_changed(site):
    site.need(site.k > 3)
    site.splice(1, 2, [user(site.fresh(site.step.messages[1]["content"]))])


@fault("tool_result_broken")
def result_never_serialised(site):
    at = len(site.step.messages) - 1
    site.need(is_result(site.step.messages[at]))
    site.lasts = True
    site.splice(at, at + 1, [site.step.messages[at] | {"content": "[object Object]"}])


@fault("template_unfilled")
def placeholder_in_the_prompt(site):
    site.splice(
        0, 1, [system(site.step.messages[0]["content"] + "\n\n" + "-" * 200 + "\nYou serve {{customer}}.")]
    )
