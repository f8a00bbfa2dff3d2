"""Planting faults and harmless habits in healthy conversations.

A plant changes one script, from the step `site.k` on. It raises Unfit where that place does not suit it.
"""

import random
from dataclasses import dataclass, field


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

    def pick_lone_result(self):
        """The position of an earlier result that is the only one for the message before it."""
        at = self.pick(is_result)
        self.need(len(self.step.messages[at - 1].get("tool_calls") or ()) == 1)
        return at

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
