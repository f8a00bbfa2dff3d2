"""A simple message is stored by a short cut, which must give what the long way gives."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tapeduck.wire.registry import named
from tapeduck.wire.stored import _read_in_full, store_message

BITS = [" ", "\n", "<think>", "</think>", "\\u00fc", '{"a":"', '"}', "\ud800", "\0", "ü", "word"]


@given(
    protocol=st.sampled_from(["chat", "responses", "messages"]),
    role=st.sampled_from(["system", "developer", "user", "assistant", "tool"]),
    content=st.lists(st.sampled_from(BITS), max_size=5).map("".join) | st.text(),
    ascii_only=st.booleans(),
)
def test_the_short_cut_changes_nothing(protocol, role, content, ascii_only):
    raw = json.dumps({"role": role, "content": content}, ensure_ascii=ascii_only).encode(
        errors="surrogatepass"
    )
    assert store_message(named(protocol), raw) == _read_in_full(named(protocol), raw, "user")
