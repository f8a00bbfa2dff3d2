"""The config's privacy rules, as the archiver applies them before anything reaches the tail."""

from collections.abc import Sequence
from hashlib import blake2b

from tapeduck.store.folder import Folder
from tapeduck.store.ingest.decoder import Decoder
from tapeduck.store.privacy.redactor import Redactor
from tapeduck.store.privacy.tiers import metadata_only
from tapeduck.store.records import Call, Row
from tapeduck.store.settings import Privacy


class PrivacyPolicy:
    def __init__(self, settings: Privacy, decoder: Decoder, folder: Folder) -> None:
        self._settings = settings
        self._redactor = Redactor(settings, decoder, folder)

    def redact(self, call: Call) -> Call:
        return self._redactor.redact(call)

    def after_failure(self, call: Call) -> Call:
        """Text that the rules could not be applied to is not kept."""
        return metadata_only(call) if self._redactor.active else call

    def keep(self, calls: Sequence[Call], rows: list[Row]) -> tuple[list[Call], list[Row]]:
        """What each call's tier and the sample leave of it. Sampling needs the calls to be linked."""
        kept: list[Call] = []
        dropped: set[str] = set()
        for call in calls:
            tier = call.tier if self._is_sampled(call) else self._settings.unsampled
            if tier == "off":
                dropped.add(call.call_id)
            else:
                kept.append(call if tier == "full" else metadata_only(call))
        rows = [row for row in rows if row.values.get("call_id") not in dropped]
        return kept, list(map(self._redactor.redact_row, rows))

    def _is_sampled(self, call: Call) -> bool:
        """By a hash of the conversation's id, so that every worker and host decides alike."""
        if self._settings.sample_rate >= 1 or call.source != "proxy":
            return True
        digest = blake2b((call.conversation_id or call.call_id).encode(), digest_size=8).digest()
        return int.from_bytes(digest) < self._settings.sample_rate * 2**64
