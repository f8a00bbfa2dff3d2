"""Call and run ids: UUIDv7 as text, so that they sort by time."""

import os
import time

SHORT_ID_LENGTH = 12


def new_id(at: float | None = None, entropy: bytes | None = None) -> str:
    """A UUIDv7 for the epoch time `at`. The same time and 8 bytes of `entropy` give the same id."""
    millis, fraction = divmod(int((time.time() if at is None else at) * 4_096_000), 4096)
    random = int.from_bytes((entropy or os.urandom(8))[:8]) >> 2
    digits = f"{millis:012x}7{fraction:03x}{random | 1 << 63:016x}"
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def short_id(full: str) -> str:
    """The ending by which lists show an id of ours. An app's own ids are left whole."""
    is_uuid = len(full) == 36 and full.count("-") == 4
    return full[-SHORT_ID_LENGTH:] if is_uuid else full
