"""What healthy apps and their users do that must not be taken for a fault."""

from tests.diagnose.faults import clock_in_the_prompt
from tests.diagnose.plants import is_result, is_text, is_user, last_turns
from tests.diagnose.scripts import as_parts
from tests.support.traffic import assistant, system, user

HABITS = []
"""Of (None, plant): a habit is a plant with no kind."""


def habit(plant):
    HABITS.append((None, plant))
    return plant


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
