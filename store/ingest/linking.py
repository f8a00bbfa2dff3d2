"""The archiver's hook for work that the store knows nothing of: linking conversations and checking them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tapeduck.store.folder import Folder
from tapeduck.store.records import Call, Row


class Linking(Protocol):
    """It lives as long as one archiver holds the lock. If it raises, the calls are archived as they are."""

    def review(self, calls: Sequence[Call]) -> tuple[Sequence[Call], Sequence[Row]]:
        """The same calls with their links filled in, and rows to archive with them.

        Calls come in the order in which they ended. Rows must not quote their text, for the calls
        may yet be stripped of it. A call's `request` may be only its frame: read its `messages`.
        """

    def sealed(self, batch: int) -> None:
        """All that was reviewed is now safe in this batch. Without this word, it will be reviewed again."""

    def close(self) -> None: ...


LinkingFactory = Callable[[Folder, int], Linking]
"""Takes the folder and the number of its last batch, by which a stale index can be told."""
