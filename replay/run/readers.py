"""What reads replies besides the rules: the entailment model, and the user's grading function."""

import asyncio
from collections.abc import Callable

from tapeduck.replay.diff.meaning import MeaningReader, is_open
from tapeduck.replay.diff.verdict import Comparison
from tapeduck.replay.entailment import load_entailment
from tapeduck.replay.grading import Grader
from tapeduck.replay.options import Options

MEANING_BATCH = 16


class Readers:
    def __init__(self, options: Options, say: Callable[[str], None] = lambda text: None) -> None:
        """Raises UsageError, before anything is sent, if one cannot be loaded."""
        self.grader = Grader(options.grade) if options.grade else None
        self._meaning = MeaningReader(load_entailment(options.meaning, say)) if options.meaning else None
        self._strict = options.strict
        self._waiting: dict[int, Comparison] = {}
        self._read: dict[int, Comparison] = {}
        self._turn = asyncio.Lock()

    async def reconsider(self, comparison: Comparison) -> Comparison:
        """Whoever gets the model next also hands it all that has queued up meanwhile."""
        if self._meaning is None or not is_open(comparison):
            return comparison
        self._waiting[id(comparison)] = comparison
        async with self._turn:
            if id(comparison) not in self._read:
                batch, self._waiting = self._waiting, {}
                read = await asyncio.to_thread(
                    self._meaning.reconsider, [*batch.values()], strict=self._strict
                )
                self._read.update(zip(batch, read, strict=True))
        return self._read.pop(id(comparison))
