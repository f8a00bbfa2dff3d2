"""The model and the user of a call that is not decoded, from a JSON or form body."""

import re
from contextlib import suppress
from urllib.parse import parse_qsl

from tapeduck.wire.jsontext import Json, NotJSON, loads
from tapeduck.wire.splitting import top_level_fields

_WANTED = ("model", "user", "safety_identifier", "metadata")
# A MIME parser would go through an uploaded file line by line, to find two short fields beside it.
_FORM_FIELD = re.compile(
    rb'\r\n[Cc]ontent-[Dd]isposition: *form-data; *name="?(model|user|safety_identifier)"?\r\n'
    rb"(?:[^\r\n]+\r\n)*\r\n([^\r\n]{1,512})\r\n--"
)


def identifying_fields(body: bytes, content_type: str | None) -> Json:
    media = (content_type or "").lower()
    if media.startswith("multipart/form-data"):
        return {name.decode(): value.decode(errors="replace") for name, value in _FORM_FIELD.findall(body)}
    with suppress(NotJSON):
        return {name: loads(bytes(raw)) for name, raw in top_level_fields(body).items() if name in _WANTED}
    pairs = parse_qsl(body.decode(errors="replace")) if "x-www-form-urlencoded" in media else []
    return {name: value for name, value in pairs if name in _WANTED}
