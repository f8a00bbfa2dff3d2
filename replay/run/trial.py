"""One recorded call on one model: from the request under test to the verdict."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from tapeduck.replay import prompts, window
from tapeduck.replay.chain import Chain
from tapeduck.replay.diff.verdict import Comparison, compare, compare_embeddings, spoken
from tapeduck.replay.draft import BYTES_PER_TOKEN, Draft, Skip, split_instructions
from tapeduck.replay.edits import edit
from tapeduck.replay.grading import Grades
from tapeduck.replay.options import Arm, Options
from tapeduck.replay.run.differ import Differ, Pair
from tapeduck.replay.run.jobs import Job, RecordedCall
from tapeduck.replay.run.plan import arm_key
from tapeduck.replay.run.readers import Readers
from tapeduck.replay.run.requester import Ask, RequestFor
from tapeduck.replay.sending.answer import Answer, Halt
from tapeduck.replay.sending.targets import Destinations
from tapeduck.store.records import Call
from tapeduck.wire.jsontext import dumps
from tapeduck.wire.message import Message


@dataclass(frozen=True)
class TrialResult:
    call_id: str
    model: str
    is_control: bool
    comparison: Comparison
    answer: Answer | None = None
    rating: prompts.Rating | None = None
    grades: Grades | None = None


class _NoSummary(Exception):
    pass


class Trials:
    def __init__(
        self,
        options: Options,
        destinations: Destinations,
        ask: Ask,
        readers: Readers | None = None,
        differ: Differ | None = None,
    ) -> None:
        self._readers, self._differ = readers, differ
        self._options, self._destinations, self._ask = options, destinations, ask
        self._policy = None if options.window is None else window.Policy.parse(options.window, options.pins)
        self._judge_halt: Halt | None = None

    async def results(self, unit: list[Job], arm: Arm) -> AsyncIterator[TrialResult]:
        """A chain goes through its finished calls again, from the response cache, to learn its replies."""
        chain = Chain(self._options.ignore) if self._options.chain else None
        for job in unit:
            if arm.is_control and self._options.control_run and job.lent is None:
                continue
            is_finished = arm_key(arm.label(job.call.model), arm.is_control) in job.finished
            if chain or not is_finished:
                result = await self._result(job, arm, None if job.call.purpose else chain)
                if not is_finished:
                    yield result
                if self._judge_halt:
                    raise self._judge_halt

    async def _result(self, job: Job, arm: Arm, chain: Chain | None) -> TrialResult:
        call, recording, answer, rating, grades = job.call, job.recording, None, None, None
        label = arm.label(call.model)
        if isinstance(recording, Skip):
            return TrialResult(call.call_id, label, arm.is_control, Comparison("skipped", (str(recording),)))
        asked = recording.draft if arm.is_control else recording.whole or recording.draft
        lent = job.lent if arm.is_control else None
        sent_as = self._options.arms[0] if lent else arm  # the recorded model may have no upstream any more
        target = self._destinations.target(call, sent_as.model, is_control=sent_as.is_control)
        request_for = RequestFor(call, label, arm.is_control, target)
        try:
            _require_like_model(call, request_for)
            draft = edit(chain.continued(asked) if chain else asked, self._options, is_control=arm.is_control)
            if self._policy and recording.whole and not arm.is_control:
                draft = await self._windowed(request_for, draft, self._policy)
            answer = lent or await self._ask(request_for, draft)
            comparison = await self._compare(recording, draft, answer)
        except Skip as skip:
            comparison = Comparison("skipped", (str(skip),))
        except _NoSummary as error:
            comparison = Comparison("error", (f"the summary failed: {error}",))
        if chain and asked.has_items and comparison.verdict != "skipped":
            chain.remember(asked, recording.reply, answer.reply if answer and not answer.error else None)
        if answer and comparison.verdict in ("reworded", "changed") and call.protocol.generates:
            rating = await self._rate(request_for, recording, answer)
        if answer and not answer.error and self._readers and self._readers.grader:
            grades = await self._readers.grader.grade(call, recording.reply, answer.reply)
        return TrialResult(call.call_id, label, arm.is_control, comparison, answer, rating, grades)

    async def _compare(self, recording: RecordedCall, draft: Draft, answer: Answer) -> Comparison:
        if answer.error is not None:
            status = f"HTTP {answer.status}: " if (answer.status or 0) >= 300 else ""
            return Comparison("error", (status + answer.error,))
        if not draft.protocol.generates:
            return compare_embeddings(recording.reply, answer.reply)
        old, new, rules = recording.reply, answer.reply, self._options.rules
        if old.final_text == new.final_text:  # then the history is not needed
            comparison = compare(old, new, draft.options, rules)
        else:
            pair = Pair(old, new, draft.endpoint, draft.body, rules)
            comparison = await self._differ.compare(pair) if self._differ else pair.compare()
        return await self._readers.reconsider(comparison) if self._readers else comparison

    async def _windowed(self, request_for: RequestFor, draft: Draft, policy: window.Policy) -> Draft:
        instructions, turns = split_instructions(draft.messages)
        fixed = [draft.body.get(name) for name in (draft.protocol.system_field or "", "tools")]
        reserved = window.tokens(instructions) + sum(len(dumps(v)) for v in fixed if v) // BYTES_PER_TOKEN
        cut = window.cut(policy, turns, reserved)
        if cut.to_summarise:
            summary = await self._summary(request_for.aside("summary"), draft, cut.to_summarise)
            instructions = [*instructions, prompts.summary_message(summary)]
        return draft.with_messages(instructions + cut.kept)

    async def _summary(self, request_for: RequestFor, draft: Draft, turns: list[list[Message]]) -> str:
        """Turn by turn, as an app would keep it. Later calls find the early steps in the response cache."""
        summary = ""
        for turn in turns:
            answer = await self._ask(request_for, prompts.summary_request(draft, summary, turn))
            if answer.error or not (summary := spoken(answer.reply.text)):
                raise _NoSummary(answer.error or "the model wrote none")
        return summary

    async def _rate(
        self, request_for: RequestFor, recording: RecordedCall, answer: Answer
    ) -> prompts.Rating | None:
        if self._options.judge is None:
            return None
        judge = request_for.aside("judge", self._destinations.target(request_for.call, self._options.judge))
        requests = prompts.judge_requests(recording.draft, recording.reply, answer.reply)
        drafts = [request.with_fields(model=judge.target.model) for request in requests]
        try:
            return prompts.rating(*[(await self._ask(judge, draft)).reply.text for draft in drafts])
        except Halt as halt:
            self._judge_halt = halt  # the answer is paid for, so its result is written before the run stops
            return "unrated"


def _require_like_model(call: Call, request_for: RequestFor) -> None:
    """Vectors of two models lie in unrelated spaces. A provider's prefix makes no other model."""
    names = {(name or "").rpartition("/")[2] for name in (call.model, call.response_model)}
    if not call.protocol.generates and (request_for.target.model or "").rpartition("/")[2] not in names:
        raise Skip("embeddings can be compared only with those of the same model")
