"""Cuts the event array of a Chrome trace into pieces that can be parsed apart.

A cut is a guess: between two objects, where the second has a "ph" key. It needs no proof, because a
piece that begins at a true boundary parses only if it also ends at one.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from stepscope.readers.limits import MAX_OUTSIDE_BYTES

PIECE_BYTES = 8 << 20

_ARRAY_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb'\s*\[(?=(?:\s*\{\s*\}\s*,)*\s*\{\s*")')
_BETWEEN = re.compile(rb"\}\s*,\s*(?=\{)")
_PHASE_KEY = re.compile(rb'"ph"\s*:')
_PROBE_BYTES = 1 << 16
_MAX_PROBES = 500
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Piece:
    """The texts of all pieces, joined, are the rest of the file."""

    text: bytes
    events_end: int | None
    """Where its last event seems to end. None if it was not cut at a boundary."""
    last: bool = False


def find_array(blocks: Iterator[bytes]) -> tuple[bytes, bytes] | None:
    """Read to the event array. Return the text up to and with its bracket, and what was read beyond."""
    text, opening = bytearray(), b""
    for block in blocks:
        searched = max(len(text) - 256, 0)
        text += block
        opening = opening or block.lstrip()[:1]
        if opening == b"{":
            found = _ARRAY_KEY.search(text, searched)
        elif opening == b"[":
            found = _BARE_ARRAY.match(text) if _PHASE_KEY.search(text, searched) else None
        elif opening:
            return None
        else:
            found = None
        if found:
            return bytes(text[: found.end()]), bytes(text[found.end() :])
        if len(text) > MAX_OUTSIDE_BYTES:
            break
    return None


def cut(blocks: Iterator[bytes], piece_bytes: int) -> Iterator[Piece]:
    held: list[bytes] = []
    size = 0
    for block in blocks:
        for offset in range(0, len(block), piece_bytes):
            held.append(block[offset : offset + piece_bytes])
            size += len(held[-1])
            if size >= piece_bytes:
                piece, rest = _join(held)
                yield piece
                held, size = [rest], len(rest)
    piece, rest = _split(b"".join(held))
    yield piece
    yield Piece(rest, None, last=True)


def _join(blocks: list[bytes]) -> tuple[Piece, bytes]:
    """A cut within the last block spares a copy of the others."""
    last, rest = _split(blocks[-1])
    if last.events_end is None:
        return _split(b"".join(blocks))
    text = b"".join([*blocks[:-1], last.text])
    return Piece(text, len(text) - len(last.text) + last.events_end), rest


def _split(text: bytes) -> tuple[Piece, bytes]:
    probes, end, reach = 0, len(text), 4096
    while end > 0 and probes < _MAX_PROBES:
        begin = max(end - reach, 0)
        for between in reversed(list(_BETWEEN.finditer(text, begin, end))[-_MAX_PROBES:]):
            probes += 1
            if _is_event(text[between.end() : between.end() + _PROBE_BYTES]):
                return Piece(text[: between.end()], between.start() + 1), text[between.end() :]
        end, reach = begin, reach * 4
    return Piece(text, None), b""


def _is_event(text: bytes) -> bool:
    try:
        return "ph" in _DECODER.raw_decode(text.decode("latin-1"))[0]
    except (ValueError, RecursionError):
        return False
