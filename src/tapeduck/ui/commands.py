"""Commands to copy into a shell. Ids come from an app's headers, so they are quoted."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from tapeduck.config import Config
from tapeduck.replay.draft import Skip
from tapeduck.replay.history import History
from tapeduck.replay.sending.safety import make_safe
from tapeduck.replay.sending.targets import Gateway, Target
from tapeduck.store.archive import Archive
from tapeduck.store.db.schema import literal
from tapeduck.store.folder import Folder
from tapeduck.store.records import Call
from tapeduck.terminal import printable
from tapeduck.wire.registry import CHAT

_TRIED_CALLS = 5
"""Of a conversation. If none of its first answered calls can be replayed, it has one cause for all."""


@dataclass(frozen=True)
class Offer:
    commands: dict[str, str]
    """By their purpose. Each runs as it stands."""
    obstacle: str | None = None
    """Why there is none to replay."""


def first_steps(folder: Folder) -> dict[str, str]:
    return {
        "1. Start the proxy": f"tapeduck serve {_archive_flag(folder)} --upstream https://api.openai.com/v1",
        "2. Point your app at it": "export OPENAI_BASE_URL=http://127.0.0.1:8484/v1",
        "Or look around first, with no key": "tapeduck demo && tapeduck ui --archive tapeduck-demo --port 0",
    }


def for_call(archive: Archive, call: Call) -> Offer:
    condition = f"call_id = {literal(call.call_id)}"
    quoted = f'"{condition}"' if re.fullmatch(r"[\w-]+", call.call_id) else shlex.quote(condition)
    return _offer(archive, f"--where {quoted}", "call", [call], [call])


def for_conversation(archive: Archive, conversation_id: str, calls: Sequence[Call]) -> Offer:
    """The calls need not have their requests."""
    likeliest = sorted(calls, key=lambda call: (call.outcome != "ok", call.tier != "full", call.turn is None))
    tried = archive.load([call.call_id for call in likeliest[:_TRIED_CALLS]])
    return _offer(archive, f"--conversation {shlex.quote(conversation_id)}", "conversation", calls, tried)


def _offer(
    archive: Archive, selection: str, name: str, calls: Sequence[Call], tried: Sequence[Call]
) -> Offer:
    flags, commands = f"{_archive_flag(archive.folder)} {selection}", {}
    history = History(archive)
    obstacles = [_obstacle(history, call) for call in tried]
    if None in obstacles:
        call = tried[obstacles.index(None)]
        flags_to_replay = f"{flags}{_upstream_flag(archive, calls, call)}"
        if call.model:
            commands["Replay, or name another model"] = (
                f"tapeduck replay {flags_to_replay} --model {shlex.quote(call.model)}"
            )
        else:
            commands["Replay"] = f"tapeduck replay {flags_to_replay}"
    if any(call.tier == "full" for call in calls):
        commands["Export as a test fixture"] = f"tapeduck export {flags} --to {name}.jsonl"
    # The page writes a control code as an escape, which would make it another command.
    runnable = {purpose: text for purpose, text in commands.items() if printable(text) == text}
    return Offer(runnable, None if None in obstacles else next(iter(obstacles), None))


def _obstacle(history: History, call: Call) -> str | None:
    """The reason for which `replay` would skip it."""
    try:
        draft = history.draft(call)
        history.reply(call)
        target = Target(gateway=Gateway(""), model=call.model, is_origin=call.source == "proxy")
        make_safe(draft, target, allow_hosted_tools=False)
    except Skip as skip:
        return str(skip)
    return None


def _upstream_flag(archive: Archive, calls: Sequence[Call], replayed: Call) -> str:
    """What an imported call says of its upstream is not trusted with a key, so it is never offered."""
    if all(call.source == "proxy" and call.upstream for call in calls):
        return ""
    settings = archive.settings
    configured = settings.replay.upstream or settings.upstream if isinstance(settings, Config) else None
    makers = f"https://{replayed.protocol.home_host or CHAT.home_host}/v1"
    return f" --upstream {shlex.quote(configured or makers)}"


def _archive_flag(folder: Folder) -> str:
    return f"--archive {shlex.quote(str(folder.root))}"
