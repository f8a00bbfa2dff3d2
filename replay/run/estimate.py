"""`--dry-run`: the run's own steps, with the recorded answers standing in for a model. Nothing is sent."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from hashlib import sha256

from tapeduck.replay.draft import BYTES_PER_TOKEN, Draft
from tapeduck.replay.options import Options
from tapeduck.replay.run.budget import output_limit
from tapeduck.replay.run.jobs import Job, RecordedCall, job_pages
from tapeduck.replay.run.plan import Plan
from tapeduck.replay.run.requester import RequestFor
from tapeduck.replay.run.trial import Trials
from tapeduck.replay.sending.answer import Answer
from tapeduck.replay.sending.sender import Sender
from tapeduck.store.archive import Archive
from tapeduck.wire.reply import Reply

_SUMMARY_TOKENS = 250


@dataclass
class Estimate:
    """For one model. Replies are taken to be as long as the recorded ones."""

    calls: int = 0
    requests: int = 0
    """Summaries included, and identical ones counted once."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    skipped: Counter[str] = field(default_factory=Counter)


async def estimate(archive: Archive, sender: Sender, plan: Plan, options: Options) -> dict[str, Estimate]:
    rehearsal = _Rehearsal(archive, sender)
    trials = Trials(options, sender.destinations, rehearsal.ask)
    for page in job_pages(archive, sender.history, plan, options):
        rehearsal.jobs = {job.call.call_id: job for unit in page for job in unit}
        for unit in page:
            for arm in options.arms:
                async for result in trials.results(unit, arm):
                    total = rehearsal.totals[result.model, result.is_control]
                    total.calls += 1
                    total.skipped.update(result.comparison.reasons * (result.comparison.verdict == "skipped"))
    return {
        model + " (control)" * is_control: total for (model, is_control), total in rehearsal.totals.items()
    }


class _Rehearsal:
    def __init__(self, archive: Archive, sender: Sender) -> None:
        self._pricing, self._sender = archive.pricing, sender
        self._seen: set[int] = set()
        self.jobs: dict[str, Job] = {}
        self.totals: defaultdict[tuple[str, bool], Estimate] = defaultdict(Estimate)

    async def ask(self, request_for: RequestFor, draft: Draft) -> Answer:
        draft = self._sender.make_safe(draft, request_for.target)
        body, recording = draft.encoded, self.jobs[request_for.call.call_id].recording
        assert isinstance(recording, RecordedCall)
        digest = sha256(body).hexdigest()
        reply = recording.reply
        if request_for.purpose:
            filler = digest.ljust(min(len(body) // 4, _SUMMARY_TOKENS * BYTES_PER_TOKEN), "x")
            reply = Reply(text=filler)
        if (key := hash(request_for.key(digest))) not in self._seen:
            self._seen.add(key)
            self._count(request_for, *_tokens(draft, len(body), recording, reply))
        return Answer(
            upstream=request_for.target.url,
            endpoint=draft.endpoint,
            request=body,
            adjustments=(),
            status=None,
            response=b"",
            reply=reply,
            error=None,
            cost_usd=None,
        )

    def _count(self, request_for: RequestFor, sent: int, made: int) -> None:
        total = self.totals[request_for.model, request_for.is_control]
        cost = self._pricing.cost(request_for.target.model, sent, made, upstream=request_for.target.url)
        total.requests += 1
        total.input_tokens += sent
        total.output_tokens += made
        total.cost_usd = None if cost is None or total.cost_usd is None else total.cost_usd + cost


def _tokens(draft: Draft, size: int, recording: RecordedCall, reply: Reply) -> tuple[int, int]:
    """The recorded counts, scaled to the new request, or else a guess from sizes."""
    sent = size / BYTES_PER_TOKEN
    if reply.input_tokens is not None:
        growth = size / len(recording.draft.encoded)
        sent = reply.input_tokens * (1 if abs(size - size / growth) < 64 else growth)
    written = len(reply.text or "") + sum(len(call.arguments or "") for call in reply.tool_calls)
    made = written // BYTES_PER_TOKEN if reply.output_tokens is None else reply.output_tokens
    return round(sent), min(made, output_limit(draft) or made)
