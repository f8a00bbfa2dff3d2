"""Faults and harmless habits to plant in healthy conversations.

A plant changes one script, from the step `site.k` on. It raises Unfit where that place does not suit it.
"""

import random
from dataclasses import dataclass, field

from tests.diagnose.scripts import as_parts
from tests.support.traffic import assistant, system, user

FAULTS = []
"""Of (kind, plant)."""
HABITS = []


class Unfit(Exception):
    pass


@dataclass
class Site:
    script: list
    k: int
    rng: random.Random
    others: list = field(default_factory=list)
    lasts: bool = True
    """Whether the fault stays in later calls, or is in one call only."""
    expected: object = None
    """The step that must have the finding, if it is not step k."""

    @property
    def step(self):
        return self.script[self.k]

    @property
    def affected(self):
        return self.script[self.k :] if self.lasts else [self.step]

    def edit(self, change):
        for step in self.affected:
            step.messages = change(list(step.messages))

    def splice(self, start, stop, new=()):
        self.edit(lambda messages: [*messages[:start], *new, *messages[stop:]])

    def pick(self, test, start=1):
        """The position of an earlier message that passes the test."""
        messages = self.step.messages
        return self.choose([i for i in range(start, len(messages) - 1) if test(messages[i])])

    def choose(self, options):
        self.need(options)
        return self.rng.choice(options)

    def need(self, condition):
        if not condition:
            raise Unfit

    def need_question(self):
        self.need(is_user(self.step.messages[-1]))

    def declare(self, **meta):
        for step in self.script:
            step.meta |= meta

    def fresh(self, text):
        return f"{text} (reference {self.rng.randrange(10**6)})"

    def foreign_turn(self):
        """A question and answer that another conversation has had by now, and this one never has."""
        own = [m for step in self.script for m in step.messages]
        steps = [s for s in self.choose(self.others) if s.at < self.step.at - 1 and not s.is_extra]
        step = self.choose(
            [s for s in steps if is_user(s.messages[-1]) and is_text(s.reply) and s.status == 200]
        )
        self.need(step.messages[-1] not in own and step.reply not in own)
        return [step.messages[-1], step.reply]


def is_user(message):
    return message["role"] == "user"


def is_text(message):
    return message["role"] == "assistant" and not message.get("tool_calls")


def is_result(message):
    return message["role"] == "tool"


def last_turns(messages, most):
    """The system prompt and at most this many messages, cut where a turn starts."""
    starts = [i for i, message in enumerate(messages) if is_user(message)]
    return [messages[0], *messages[next((i for i in starts if len(messages) - i <= most), starts[-1]) :]]


def fault(kind):
    return lambda plant: FAULTS.append((kind, plant)) or plant


def habit(plant):
    HABITS.append(plant)
    return plant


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
    at = site.pick(is_result)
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
    at = site.pick(is_result) - 1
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


def _always(site, change):
    for step in site.script:
        step.messages = change(list(step.messages))


@habit
def sdk_retries(site):
    step = site.choose(site.script)
    step.retry = 2
    first = (
        {"status": 429} if site.rng.random() < 0.5 else {"ending": "client_left", "reply": assistant("Lost.")}
    )
    site.script += [step.beside(-0.8, retry=0, **first), step.beside(-0.4, retry=1, status=500)]


@habit
def regeneration(site):
    site.script.append(site.step.beside(site.choose([-0.5, 0.5]), reply=assistant(site.fresh("Let me see."))))


@habit
def edit(site):
    site.need_question()
    messages = [*site.step.messages[:-1], user(site.fresh("No, I meant something else."))]
    offset = site.choose([-0.5, 0.5, site.script[-1].at - site.step.at + 0.5])
    site.script.append(site.step.beside(offset, messages=messages, reply=assistant(site.fresh("I see."))))


@habit
def stopped_reply(site):
    site.need_question()
    at, text = len(site.step.messages) - 2, site.step.messages[-2]["content"]
    site.script[site.k - 1].ending = "client_left"
    site.script[site.k - 1].reply = assistant(text[:40])
    site.lasts = True
    site.splice(at, at + 1, [assistant(text[:25])])


@habit
def window_of_messages(site):
    most = site.rng.randrange(3, 20)
    site.declare(window={"strategy": "sliding", "max_messages": most})
    _always(site, lambda messages: last_turns(messages, most))


@habit
def window_that_keeps_the_first_question(site):
    site.declare(window={"strategy": "truncate", "max_messages": 10})
    _always(site, lambda m: m if len(kept := last_turns(m, 9)) == len(m) else [*m[:2], *kept[1:]])


@habit
def window_of_tokens(site):
    def fit(messages):
        options = (last_turns(messages, most) for most in range(len(messages), 0, -1))
        return next((m for m in options if len(str(m)) / 4 <= 2500), last_turns(messages, 1))

    site.declare(window={"strategy": "truncate", "max_tokens": 2500})
    _always(site, fit)


@habit
def summary(site):
    at, text = (
        site.pick(is_user, start=4),
        site.fresh("The customer asked about a booking, and gave their id."),
    )
    old, site.lasts = site.step.messages[1:at], True
    told = f"Summary so far: {text}"
    forms = [[system(told)], [user(told)], [assistant(told)], [user(told), assistant("Understood.")]]
    if site.rng.random() < 0.5:
        site.declare(window={"strategy": "summary"})
    if site.rng.random() < 0.2:
        site.splice(0, at, [system(f"{site.step.messages[0]['content']}\n{told}")])
    else:
        site.splice(1, at, site.choose(forms))
    side = site.step.beside(
        -0.5, messages=[system("You summarise."), *old, user("Summarise.")], reply=assistant(text)
    )
    side.meta |= site.choose([{}, {"purpose": "summary"}])
    site.script.append(side)


@habit
def title_call(site):
    history, ask = [*site.step.messages, site.step.reply], user("Give this conversation a short title.")
    site.need(is_text(site.step.reply) and site.k + 1 < len(site.script))
    flat = user(f"Title for: {history[1]['content']}")
    forms = [[*history, ask], [system("You write titles."), *history[1:], ask], [*history[1:], ask], [flat]]
    side = site.step.beside(0.5, messages=site.choose(forms), reply=assistant(site.fresh("A booking")))
    side.meta |= site.choose([{}, {}, {"purpose": "title"}])
    site.script.append(side)


@habit
def sub_agents(site):
    for offset in (0.3, 0.35):
        ask = [system("You look things up."), user(site.fresh("Find the fare."))]
        call = assistant(None, ("call_1", "search", {"q": site.fresh("fare")}))
        more = [*ask, call, {"role": "tool", "tool_call_id": "call_1", "content": "120"}]
        site.script.append(site.step.beside(offset, messages=ask, reply=call))
        site.script.append(site.step.beside(offset + 0.3, messages=more, reply=assistant("It is 120.")))


@habit
def examples(site):
    shots = [
        user("Can I bring a cat?"),
        assistant("Yes, in a carrier."),
        user("And a dog?"),
        assistant("If small."),
    ]
    _always(site, lambda messages: [messages[0], *shots, *messages[1:]])


@habit
def greeting(site):
    _always(site, lambda messages: [messages[0], assistant("Hello! How can I help?"), *messages[1:]])


@habit
def memory(site):
    owner, said = (
        site.fresh("owner"),
        [user(site.fresh("I like aisle seats.")), assistant(site.fresh("Noted."))],
    )
    site.declare(user=owner)
    first = site.script[0]
    earlier = first.beside(-0.9, messages=[first.messages[0], said[0]], reply=said[1])
    earlier.meta |= {"conversation": site.fresh("earlier")} if "conversation" in first.meta else {}
    _always(site, lambda messages: [messages[0], *said, *messages[1:]])
    site.script.append(earlier)


@habit
def yes_to_everything(site):
    _always(
        site, lambda messages: [user("yes") if i > 1 and is_user(m) else m for i, m in enumerate(messages)]
    )


@habit
def began_before_recording(site):
    del site.script[: site.k]


@habit
def clock(site):
    site.k, site.lasts = 0, True
    clock_in_the_prompt(site)


@habit
def another_way_of_writing(site):
    _always(site, lambda messages: [as_parts(m) if m["role"] == "assistant" else m for m in messages])


@habit
def context_in_the_question(site):
    def with_context(message):
        return user(
            f"{site.fresh('From the handbook:')} {'Bags cost 50 dollars. ' * 40}\n{message['content']}"
        )

    _always(site, lambda m: [*m[:-1], with_context(m[-1])] if is_user(m[-1]) else m)


@habit
def context_beside_the_question(site):
    role = site.choose([user, system])
    _always(site, lambda m: [*m[:-1], role(site.fresh("From the handbook:")), m[-1]] if is_user(m[-1]) else m)


@habit
def reminder_at_the_end(site):
    role = site.choose([user, system])
    _always(site, lambda messages: [*messages, role("Remember to keep to the policy, and be brief.")])


@habit
def finished_tool_calls_left_out(site):
    def prune(messages):
        last = max(i for i, message in enumerate(messages) if is_user(message))
        return [m for i, m in enumerate(messages) if i >= last or not (is_result(m) or m.get("tool_calls"))]

    _always(site, prune)


@habit
def old_results_cleared(site):
    _always(site, lambda ms: [m | {"content": "[cleared]"} if is_result(m) else m for m in ms[:-5]] + ms[-5:])
