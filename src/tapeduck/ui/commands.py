"""Commands to copy into a shell. Ids come from an app's headers, so they are quoted."""

import re
import shlex

from tapeduck.store.db.schema import literal
from tapeduck.store.folder import Folder


def first_steps(folder: Folder) -> dict[str, str]:
    return {
        "1. Start the proxy": f"tapeduck serve {_archive_flag(folder)} --upstream https://api.openai.com/v1",
        "2. Point your app at it": "export OPENAI_BASE_URL=http://127.0.0.1:8484/v1",
        "Or look around first, with no key": "tapeduck demo && tapeduck ui --archive tapeduck-demo --port 0",
    }


def for_call(folder: Folder, call_id: str) -> dict[str, str]:
    condition = f"call_id = {literal(call_id)}"
    quoted = f'"{condition}"' if re.fullmatch(r"[\w-]+", call_id) else shlex.quote(condition)
    return _commands(folder, f"--where {quoted}", "call")


def for_conversation(folder: Folder, conversation_id: str) -> dict[str, str]:
    return _commands(folder, f"--conversation {shlex.quote(conversation_id)}", "conversation")


def _commands(folder: Folder, selection: str, name: str) -> dict[str, str]:
    flags = f"{_archive_flag(folder)} {selection}"
    return {
        "Replay on another model": f"tapeduck replay {flags} --model MODEL",
        "Export as a test fixture": f"tapeduck export {flags} --to {name}.jsonl",
    }


def _archive_flag(folder: Folder) -> str:
    return f"--archive {shlex.quote(str(folder.root))}"
