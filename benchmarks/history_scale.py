"""What linking and checking cost: for each call as the archive grows, and for one very long conversation.

Run from the repository's root: python -m benchmarks.history_scale [--calls N] [--turns N]
Times are CPU time of the linking alone, with its index on disk, in batches as the archiver makes them.
"""

import argparse
import random
import resource
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import cache
from itertools import count, islice
from statistics import fmean

from tapeduck.diagnose.audit import check_archive
from tapeduck.diagnose.live import LiveLinking
from tapeduck.diagnose.settings import CheckSettings
from tapeduck.store.archive import Archive
from tapeduck.store.ids import new_id
from tapeduck.store.records import Call
from tapeduck.wire.registry import CHAT
from tapeduck.wire.stored import store_message
from tests.support import traffic

BATCH = 500
AT_ONCE = 200
SPAN = 20_000

_seconds = count()


@cache
def stock(role, text):
    return message(role, text)


def message(role, text):
    return store_message(CHAT, traffic.as_bytes({"role": role, "content": text}))


def conversation(name, turns, *, is_named, window=None):
    """Everyone opens with the same greeting, and says "yes" now and then."""
    history = []
    for turn in range(turns):
        question = f"Question {turn} of {name}, about an order"
        history.append(stock("user", "yes" if turn else "hi") if turn % 4 == 0 else message("user", question))
        reply = message("assistant", f"The answer to {question}") if turn else stock("assistant", "Hello!")
        at = traffic.EPOCH + timedelta(seconds=next(_seconds))
        messages = (stock("system", "You help with orders."), *history[-(window or len(history)) :])
        yield Call(
            call_id=new_id(at.timestamp()),
            started_at=at,
            endpoint="chat",
            method="POST",
            path="/v1/chat/completions",
            model="gpt-4o",
            outcome="ok",
            duration_ms=500.0,
            conversation_id=name if is_named else None,
            inferred=False if is_named else None,
            window_config=window and f'{{"strategy":"sliding","max_messages":{window}}}',
            message_count=len(messages),
            messages=messages,
            reply_hashes=(reply.hash,),
        )
        history.append(reply)


def crowd(turns, **options):
    """An endless stream of calls from many conversations at once."""
    rng, names = random.Random(1), (f"conversation-{number}" for number in count())
    live = [conversation(next(names), rng.randint(1, turns), **options) for _ in range(AT_ONCE)]
    while True:
        slot = rng.randrange(AT_ONCE)
        while (call := next(live[slot], None)) is None:
            live[slot] = conversation(next(names), turns, **options)
        yield call


class Load:
    """An linking, and the calls that it is fed."""

    def __init__(self, stack, calls, first):
        self.archive = Archive(stack.enter_context(tempfile.TemporaryDirectory()))
        self.archive.pricing.window("gpt-4o")
        self.linking = stack.enter_context(closing(LiveLinking(self.archive, CheckSettings(), 0)))
        self.calls, self.batches, self.findings = calls, 0, 0
        for _ in range(first // BATCH):
            self.feed()

    def feed(self):
        """One batch. Returns the microseconds for each call."""
        batch = list(islice(self.calls, BATCH))
        self.batches += 1
        began = time.process_time()
        self.findings += len(self.linking.review(batch)[1])
        self.linking.sealed(self.batches)
        return (time.process_time() - began) / BATCH * 1e6

    def index_bytes(self):
        self.linking.close()
        return sum(file.stat().st_size for file in self.archive.folder.cache.iterdir()) / self.batches / BATCH


def race(*loads):
    """The mean cost of each over the next calls. They take turns, so a busy machine slows all alike."""
    costs = [[load.feed() for load in loads] for _ in range(SPAN // BATCH)]
    return [fmean(column) for column in zip(*costs, strict=True)]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=1000)
    options = parser.parse_args()

    for is_named in (True, False):
        with ExitStack() as stack:
            small = Load(stack, crowd(10, is_named=is_named), 10_000)
            large = Load(stack, crowd(10, is_named=is_named), options.calls)
            early, late = race(small, large)
            print(
                f"{'with' if is_named else 'without'} ids: {early:.0f} µs a call after 10,000 calls, "
                f"{late:.0f} µs after {options.calls:,} (×{late / early:.2f}); "
                f"index {large.index_bytes():.0f} bytes a call; {large.findings} findings; "
                f"peak memory {peak_megabytes():.0f} MB"
            )
    for label, window in (("up to 200 messages", None), ("a sliding window of 21 messages", 21)):
        with ExitStack() as stack:
            load = Load(stack, crowd(100, is_named=False, window=window), 10_000)
            print(f"{label}: {race(load)[0]:.0f} µs a call; {load.findings} findings")

    with tempfile.TemporaryDirectory() as folder:
        archive = Archive(
            folder, linking=lambda _, batch: LiveLinking(Archive(folder), CheckSettings(), batch)
        )
        with archive.journal("benchmark") as journal:
            for call in conversation("long", options.turns, is_named=False):
                journal.add_call(call)
        archive.catch_up()
        began = time.process_time()
        findings = check_archive(archive, CheckSettings())
        seconds = time.process_time() - began
        ((turns,),) = archive.query("SELECT max(turn) FROM calls").rows
        print(f"`check` of one conversation of {turns:,} turns: {seconds:.1f} s; {len(findings)} findings")


if __name__ == "__main__":
    main()
