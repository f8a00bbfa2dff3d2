"""What the first release offered to programs."""

from importlib import import_module

import tapeduck
from tapeduck.config import load_config
from tapeduck.replay.draft import Skip
from tapeduck.replay.options import Options
from tapeduck.replay.sending.answer import Halt
from tapeduck.replay.sending.sender import Sender
from tests.support import traffic
from tests.support.traffic import user

NAMES = (
    "ArchiveReader Call Finding Playback TapeduckError check_calls git_commit headers open_archive read_calls"
)


def test_every_offered_name_keeps_its_import_path():
    assert all(callable(getattr(tapeduck, name)) for name in NAMES.split())
    for package in ("proxy", "store", "replay.run", "replay.sending", "replay.diff", "replay.report"):
        import_module(f"tapeduck.{package}")
    assert issubclass(Halt, tapeduck.TapeduckError)
    assert issubclass(Skip, Exception)


async def test_the_example_of_sending_one_request_still_runs(archive, gateway):
    [call] = archive.load(traffic.record(archive, [traffic.chat([user("Hi")])]))
    async with Sender(archive, load_config(), Options(upstream=gateway.url)) as sender:
        target = sender.destinations.target(call, None)
        draft = sender.history.draft(call)
        draft = draft.with_items([*draft.items, user("Again")])
        answer = await sender.send(draft.with_fields(temperature=0), target)
    assert (target.url, answer.error, answer.reply.text) == (gateway.url, None, "Hello.")
    assert gateway.seen[0].json == {
        "model": "gpt-4o",
        "messages": [user("Hi"), user("Again")],
        "temperature": 0,
    }
