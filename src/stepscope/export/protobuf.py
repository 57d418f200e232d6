"""As much of Protocol Buffers' wire format as a Perfetto trace needs."""

from __future__ import annotations

import functools
import struct

_MASK = 2**64 - 1
_SINGLE = [bytes((low,)) for low in range(128)]
_SINGLE_GOING_ON = [bytes((low | 128,)) for low in range(128)]


@functools.cache
def pairs() -> list[bytes]:
    """Fourteen bits of a varint that goes on."""
    return [bytes((low & 127 | 128, low >> 7 | 128)) for low in range(1 << 14)]


def varint(value: int) -> bytes:
    """A negative number is written as its two's complement."""
    if 0 <= value < 128:
        return _SINGLE[value]
    value &= _MASK
    encoded, table = b"", pairs()
    while value >= 1 << 14:
        encoded += table[value & 0x3FFF]
        value >>= 14
    return encoded + (_SINGLE[value] if value < 128 else _SINGLE_GOING_ON[value & 127] + _SINGLE[value >> 7])


def number(field: int, value: int) -> bytes:
    return varint(field << 3) + varint(value)


def fixed64(field: int, value: int) -> bytes:
    return varint(field << 3 | 1) + value.to_bytes(8, "little")


def double(field: int, value: float) -> bytes:
    return varint(field << 3 | 1) + struct.pack("<d", value)


def message(field: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return varint(field << 3 | 2) + varint(len(body)) + body


def text(field: int, value: str) -> bytes:
    return message(field, value.encode(errors="replace"))
