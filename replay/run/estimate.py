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
from tapeduck.wire.jsontext import as_text
from tapeduck.wire.message import Message
from tapeduck.wire.reply import Reply, Usage

_SUMMARY_TOKENS = 250


@dataclass
class Estimate:
    """For one model. Replies are taken to be as long as the recorded ones."""

    calls: int = 0
    requests: int = 0
    """Summaries included, and identical ones counted once."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    """Of the requests that have a price."""
    unpriced_requests: int = 0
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
            reply = Reply(choices=((Message.of("assistant", filler),),))
        if (key := hash(request_for.key(digest))) not in self._seen:
            self._seen.add(key)
            self._count(request_for, _usage(draft, len(body), recording, reply))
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

    def _count(self, request_for: RequestFor, usage: Usage) -> None:
        total, target = self.totals[request_for.model, request_for.is_control], request_for.target
        total.requests += 1
        total.input_tokens += usage.input_tokens or 0
        total.output_tokens += usage.output_tokens or 0
        if (cost := self._pricing.cost(usage, target.model, upstream=target.url).usd) is None:
            total.unpriced_requests += 1
        else:
            total.cost_usd = (total.cost_usd or 0.0) + cost


def _usage(draft: Draft, size: int, recording: RecordedCall, reply: Reply) -> Usage:
    """The recorded counts, scaled to the new request, or else a guess from sizes."""
    recorded, sent = reply.usage, size / BYTES_PER_TOKEN
    if recorded.input_tokens is not None:
        growth = size / len(recording.draft.encoded)
        sent = recorded.input_tokens * (1 if abs(size - size / growth) < 64 else growth)
    written = len(reply.text or "") + sum(len(call.arguments or "") for call in reply.tool_calls)
    made = written // BYTES_PER_TOKEN if recorded.output_tokens is None else recorded.output_tokens
    return Usage(
        input_tokens=round(sent),
        output_tokens=min(made, output_limit(draft) or made),
        input_audio_tokens=recorded.input_audio_tokens,
        output_audio_tokens=recorded.output_audio_tokens,
        service_tier=as_text(draft.body.get("service_tier")),
    )
