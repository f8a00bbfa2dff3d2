"""Images that a call holds inline. One that it only names, by a URL or a file id, is never fetched."""

import base64
import re
from hashlib import blake2b

from tapeduck.store.records import Call
from tapeduck.ui.visit import url
from tapeduck.wire.message import Media, every_part
from tapeduck.wire.stored import restore

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
"""The bytes decide, not the type that was declared. SVG is left out, for it can hold a script."""
_SIGNATURE_CHARS = 16


def image_address(call_id: str, media: Media) -> str | None:
    """None if it is no picture that may be shown."""
    if media.data is None or not _media_type(_decoded(media.data[:_SIGNATURE_CHARS])):
        return None
    return url(f"/calls/{call_id}/images/{_digest(media.data)}")


def find_image(call: Call, digest: str) -> tuple[str, bytes] | None:
    """Its media type and its bytes."""
    sent = (restore(call.protocol, stored) for stored in call.messages)
    messages = [*filter(None, sent), *(message for choice in call.reply().choices for message in choice)]
    for part in every_part(part for message in messages for part in message.parts):
        if isinstance(part, Media) and part.data and _digest(part.data) == digest:
            data = _decoded(part.data)
            return (media_type, data) if (media_type := _media_type(data)) else None
    return None


def _digest(data: str) -> str:
    return blake2b(data.encode(errors="replace"), digest_size=8).hexdigest()


def _decoded(data: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(data + "==")  # it reads both alphabets, and spare padding is harmless
    except ValueError:
        return b""


def _media_type(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)
