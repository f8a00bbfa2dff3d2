"""Nothing is lost silently: what cannot be archived is kept in damaged/, and noted in the `losses` view."""

from datetime import UTC, datetime

from tapeduck.store.folder import Folder, replacing
from tapeduck.store.records import Row


def loss(calls: int | None, cause: str, *, is_damage: bool = False) -> Row:
    """`is_damage` marks what had been recorded, and went missing afterwards."""
    return Row(
        "losses",
        {"noticed_at": datetime.now(UTC), "lost_calls": calls, "cause": cause, "is_damage": is_damage},
    )


def set_aside(folder: Folder, name: str, data: bytes, what: str, calls: int | None) -> Row:
    folder.damaged.mkdir(mode=0o700, exist_ok=True)
    with replacing(folder.damaged / name) as draft:
        draft.write_bytes(data)
    return loss(calls, f"set aside in damaged/{name}: {what}")
