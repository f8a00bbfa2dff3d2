"""Changing a suite: adding cases from the archive, writing a run's marks back, and erasing a user's cases."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tapeduck.replay.diff.words import words
from tapeduck.replay.draft import Skip
from tapeduck.replay.history import History
from tapeduck.replay.suite.files import SETTINGS, Case, CaseOrigin, Mark, SavedReply, Suite, fingerprint
from tapeduck.replay.suite.running import case_of, request_of
from tapeduck.replay.suite.sampling import by_coverage
from tapeduck.store.archive import Archive
from tapeduck.store.decoder import Decoder
from tapeduck.store.errors import Inconclusive, UsageError
from tapeduck.store.privacy.bodies import redact_body, redact_string
from tapeduck.store.privacy.redactor import Redactor
from tapeduck.store.privacy.rules import BUILT_IN
from tapeduck.store.records import Call
from tapeduck.store.selection import Selection
from tapeduck.wire.decoding import read_reply
from tapeduck.wire.jsontext import dumps, loads, present, to_column
from tapeduck.wire.registry import named

T = TypeVar("T")

_HEADING = """\
# A tapeduck suite: `replay --suite FOLDER` runs it. The folder holds your users' words.
# Each setting is a flag of `replay`, and a flag that is given overrides it.
"""
_EXAMPLES = """\
# model: gpt-5-mini
# system-prompt: ../prompts/support.txt
# judge: gpt-5

# What must hold of every reply. A case can have an `expect` of its own.
# expect:
#   does_not_contain: [password, as an AI]
"""
_WORDS_IN_A_NAME, _LONGEST_NAME = 6, 48
_MARKS = """
    SELECT call_id, review, review_note, endpoint, status, response FROM replay_results
    WHERE run_id = ? AND review IS NOT NULL AND response IS NOT NULL ORDER BY call_id, review, model"""


@dataclass
class Added:
    cases: int = 0
    upstreams: set[str | None] = field(default_factory=set)
    skipped: Counter[str] = field(default_factory=Counter)


def add_cases(archive: Archive, path: str, selection: Selection, size: int, *, mask: bool) -> Added:
    suite, history, added = _new_or_existing(path), History(archive), Added()
    earlier = suite.cases
    requests = {dumps(case.request) for case in earlier.values()}
    taken = [case.origin.call for case in earlier.values() if case.origin.call]
    chosen, masker = by_coverage(archive, selection, size, taken), _Masker(archive, is_on=mask)
    while added.cases < size and (call_ids := list(islice(chosen, size - added.cases))):
        for call in archive.paged(call_ids):
            try:
                case = masker.case(_as_case(history, call))
            except Skip as skip:
                added.skipped[str(skip)] += 1
                continue
            if (request := dumps(case.request)) not in requests:
                requests.add(request)
                suite.add_case(_name(case), case)
                added.cases += 1
                added.upstreams.add(call.upstream if call.source == "proxy" else None)
    if not (added.cases or earlier):
        raise Inconclusive("No call that can be a case matches, so no suite was made.")
    if not (suite.folder / SETTINGS).exists():
        upstream = next(iter(added.upstreams)) if len(added.upstreams) == 1 else None
        suite.create(_HEADING, present({"upstream": upstream}), _EXAMPLES)
    if suite.folder.resolve() not in (known := [one.folder for one in known_suites(archive)]):
        archive.folder.suites.write_text("".join(f"{one}\n" for one in [*known, suite.folder.resolve()]))
    return added


def approve(archive: Archive, suite: Suite, run_id: str) -> Counter[str]:
    """How many marks were written, by their review, and how many were left out, by the reason."""
    cases = suite.cases
    names = {name: name for name in cases} | {case.origin.call or name: name for name, case in cases.items()}
    rows = archive.query(_MARKS, [run_id]).rows
    calls = {call.call_id: call for call in archive.load([row[0] for row in rows], bodies=False)}
    masker, counts = _Masker(archive, is_on=True), Counter[str]()
    for call_id, review, note, endpoint, status, response in rows:
        reply, own_case = read_reply(named(endpoint), response, status), case_of(calls[call_id])
        if (name := names.get(own_case or call_id)) is None:
            counts["not in this suite"] += 1
        elif not SavedReply.can_hold(reply):
            counts["with parts that a suite cannot hold"] += 1
        else:
            # A reply to a case saw only what the suite holds, and must stay as it is to be known again.
            said = SavedReply.of(reply) if own_case else masker.applied(SavedReply.of(reply))
            request = request_of(calls[call_id]) if own_case else fingerprint(cases[name].request)
            latest = next((mark for mark in reversed(suite.marks[name]) if mark.reply == said), None)
            if latest and (latest.review, latest.request) == (review, request):
                counts["there already"] += 1
            else:
                suite.add_mark(
                    name, Mark(review=review, note=note and masker.text(note), request=request, reply=said)
                )
                counts[review] += 1
    return counts


def known_suites(archive: Archive) -> list[Suite]:
    """Those that were filled from this archive, wherever they still are."""
    listed = archive.folder.suites.read_text().splitlines() if archive.folder.suites.exists() else []
    return [Suite(Path(line)) for line in listed]


def cases_of(archive: Archive, suite: Suite, user: str | None, conversation: str | None) -> list[str]:
    """By the ids that they were added with, and by those that their calls have now."""
    name, field_name = (user, "user") if user else (conversation, "conversation")
    assert name
    spellings = {*archive.spellings(name), _Masker(archive, is_on=True).text(name)}
    theirs = {
        call.call_id for call in archive.calls(Selection(user=user, conversation=conversation), bodies=False)
    }
    origins = {case_name: case.origin for case_name, case in suite.cases.items()}
    return [
        one
        for one, origin in origins.items()
        if origin.call in theirs or getattr(origin, field_name) in spellings
    ]


def _new_or_existing(path: str) -> Suite:
    folder = Path(path)
    if folder.exists() and not (folder / SETTINGS).exists() and any(folder.glob("[!.]*")):
        raise UsageError(f"{path} holds other files, and no {SETTINGS}. Give the suite a folder of its own.")
    return Suite(folder)


def _as_case(history: History, call: Call) -> Case:
    draft, reply = history.draft(call), history.reply(call)
    if not SavedReply.can_hold(reply):
        raise Skip("its reply has hosted or custom tools, or parts of an unknown type")
    origin = CaseOrigin(call=call.call_id, conversation=call.conversation_id, user=call.user_id)
    request = draft.with_fields(model=call.model).body if call.model else draft.body
    return Case(origin=origin, protocol=draft.endpoint, request=request, reply=SavedReply.of(reply))


def _name(case: Case) -> str:
    """What the user last said, and a hash that tells it from others."""
    messages = named(case.protocol).read_request(case.request).messages
    asked = next((one.text for one in reversed(messages) if one.speaker == "user" and one.text), "")
    plain = [word for word in words(asked[:200]) if word.isascii() and word.isalpha()]
    gist = "-".join(plain[:_WORDS_IN_A_NAME])[:_LONGEST_NAME] or "case"
    return f"{gist}-{fingerprint(case.request)}"


class _Masker:
    """With all the built-in rules, and the config's own."""

    def __init__(self, archive: Archive, *, is_on: bool) -> None:
        privacy = archive.settings.privacy
        rules = privacy.model_copy(update={"redact": tuple(BUILT_IN)}) if is_on else privacy
        self.text = Redactor(rules, Decoder(), archive.folder).text

    def case(self, case: Case) -> Case:
        request = loads(redact_body(dumps(case.request), self.text, named(case.protocol)))
        return replace(
            case, origin=self.applied(case.origin), request=request, reply=self.applied(case.reply)
        )

    def applied(self, value: T) -> T:
        return msgspec.json.decode(redact_string(to_column(value), self.text), type=type(value))
