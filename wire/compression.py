"""Undoing `Content-Encoding` under a size cap, so that a small body cannot fill the memory."""

import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_Step = Callable[[bytes, int], bytes]


class Undecodable(ValueError):
    """Says why a body has to stay in its content encoding."""


def is_encoded(encoding: str | None) -> bool:
    return bool(encoding and _codings(encoding))


def decompress(chunks: Sequence[bytes], encoding: str, limit: int, *, whole: bool = True) -> list[bytes]:
    """What each chunk adds to the plain body. Unless it is `whole`, the body may stop short."""
    plain = list(chunks)
    if not any(plain):
        return plain
    for coding in reversed(_codings(encoding)):
        step, finished = _decompressor(coding, b"".join(plain[:2])[:2])
        room = limit
        for index, chunk in enumerate(plain):
            try:
                plain[index] = step(chunk, room + 1)
            except (zlib.error, brotli.error, zstd.ZstdError) as error:
                raise Undecodable(f"not valid {coding} ({error})") from None
            room -= len(plain[index])
            if room < 0:
                raise Undecodable(f"more than {limit:,} bytes once decompressed")
        if whole and not finished():
            raise Undecodable(f"not valid {coding} (it ends early)")
    return plain


def _codings(encoding: str) -> list[str]:
    names = (name.strip() for name in encoding.lower().split(","))
    return [name for name in names if name and name != "identity"]


def _decompressor(coding: str, start: bytes) -> tuple[_Step, Callable[[], bool]]:
    if coding in ("gzip", "x-gzip"):
        return _members(lambda: zlib.decompressobj(zlib.MAX_WBITS | 16))
    if coding == "deflate":
        # Some servers leave out the zlib wrapper.
        wrapped = len(start) == 2 and start[0] & 0x0F == 8 and int.from_bytes(start) % 31 == 0
        return _members(lambda: zlib.decompressobj(zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS))
    if coding == "zstd":
        return _members(zstd.ZstdDecompressor)
    if coding == "br":
        return _brotli()
    raise Undecodable(f"in an unknown content encoding ({coding})")


def _members(new: Callable[[], Any]) -> tuple[_Step, Callable[[], bool]]:
    """gzip and zstd allow several complete members, one after another."""
    member = new()

    def step(data: bytes, room: int) -> bytes:
        nonlocal member
        plain = bytearray()
        while data and len(plain) < room:
            if member.eof:
                member = new()
            plain += member.decompress(data, room - len(plain))
            data = member.unused_data
        return bytes(plain)

    return step, lambda: member.eof


def _brotli() -> tuple[_Step, Callable[[], bool]]:
    decoder = brotli.Decompressor()

    def step(data: bytes, room: int) -> bytes:
        plain = bytearray(decoder.process(data, output_buffer_limit=room))
        while len(plain) < room and not decoder.is_finished():
            if not (more := decoder.process(b"", output_buffer_limit=room)):
                break
            plain += more
        return bytes(plain)

    return step, decoder.is_finished
