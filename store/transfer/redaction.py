"""The rules that apply to calls as they leave an archive."""

from tapeduck.store.archive import Archive
from tapeduck.store.ingest.decoder import Decoder
from tapeduck.store.privacy.redactor import Redactor
from tapeduck.store.privacy.rules import BUILT_IN


def redactor_for(archive: Archive, *, or_built_in: bool) -> Redactor:
    """With the config's rules. If it has none, `or_built_in` takes all the built-in ones."""
    privacy = archive.settings.privacy
    if or_built_in and not (privacy.redact or privacy.patterns):
        privacy = privacy.model_copy(update={"redact": tuple(BUILT_IN)})
    return Redactor(privacy, Decoder(), archive.folder)
