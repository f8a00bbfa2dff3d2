"""An erased call stays erased: what is written about it late is dropped, and a replay is told to skip it."""

from collections.abc import Collection, Iterable, Sequence

from tapeduck.store.db import database
from tapeduck.store.folder import Folder, replacing
from tapeduck.store.ids import new_id
from tapeduck.store.locks import is_held
from tapeduck.store.records import Row


def without_erased(folder: Folder, rows: Sequence[Row], new_calls: Collection[str] = ()) -> list[Row]:
    """A row needs its call, and a row with bodies needs the call's text."""
    wanted = sorted({call_id for row in rows if (call_id := row.values.get("call_id"))}.difference(new_calls))
    if not wanted:
        return list(rows)
    sql = "SELECT call_id, tier FROM calls WHERE call_id BETWEEN ? AND ? AND call_id IN (SELECT unnest(?))"
    with database.reading(folder) as connection:
        tiers = dict.fromkeys(wanted) | dict(
            connection.execute(sql, [wanted[0], wanted[-1], wanted]).fetchall()
        )

    def may_stay(row: Row) -> bool:
        tier = tiers.get(row.values.get("call_id"), "full")
        return tier == "full" or (
            tier is not None and not any(isinstance(v, bytes) for v in row.values.values())
        )

    return list(filter(may_stay, rows))


def announce_erasure(folder: Folder, call_ids: Iterable[str]) -> None:
    """To the replays that are at work, which hold calls in memory."""
    if any(map(is_held, folder.run.glob("replay-*.lock"))):
        with replacing(folder.run / f"{new_id()}.erased", durable=False) as draft:
            draft.write_text("\n".join(call_ids))
    else:
        for file in folder.run.glob("*.erased"):
            file.unlink()


class Erasures:
    """The calls that are erased from now on."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._seen = set(folder.run.glob("*.erased"))
        self._call_ids: set[str] = set()

    def __contains__(self, call_id: object) -> bool:
        for file in set(self._folder.run.glob("*.erased")) - self._seen:
            self._call_ids.update(file.read_text().split("\n"))
            self._seen.add(file)
        return call_id in self._call_ids
