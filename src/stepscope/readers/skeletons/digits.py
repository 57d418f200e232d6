"""Finds, blanks and reads the numbers in JSON text, without a loop over them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stepscope.readers.skeletons.scan import tails_of
from stepscope.trace.intervals import Flags, Ints

Codes = NDArray[np.uint8]
Words = NDArray[np.uint64]

MARGIN = 64
_CACHED_BYTES = 1 << 20
"""Several passes over this much stay in the processor's cache. With less, threads lose more to the GIL."""
_LEAST_EVENT_BYTES = 32
"""On average. Shorter stretches are objects within events, and comparing them takes many times their size."""

_LAST_DIGITS = np.array([2**64 - 2 ** (64 - 8 * count) & 0x0F0F0F0F0F0F0F0F for count in range(9)], np.uint64)


def padded(text: bytes | memoryview) -> Codes:
    """With MARGIN spaces before it and at least as many after, so that no word reaches outside it."""
    codes = np.empty((len(text) // MARGIN + 3) * MARGIN, np.uint8)
    codes[:MARGIN] = codes[-2 * MARGIN :] = ord(" ")
    codes[MARGIN : MARGIN + len(text)] = np.frombuffer(text, np.uint8)
    return codes


def words_of(codes: Codes) -> Words:
    """The eight bytes from each position on."""
    return np.ndarray((len(codes) - 7,), "<u8", codes, strides=(1,))


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        # For each pair of bytes before the colon, a bit for each key that allows it.
        tails = tails_of(keys)
        self._allowed = np.zeros((4, 256, 256), np.min_scalar_type(2 ** len(tails) - 1))
        for number, tail in enumerate(tails):
            codes: list[int | slice] = [*[slice(None)] * (8 - len(tail)), *tail]
            for pair in range(4):
                self._allowed[pair, codes[2 * pair + 1], codes[2 * pair]] |= self._allowed.dtype.type(1 << number)

    def others(self, tails: Words) -> NDArray[np.bool_]:
        """Whether each word ends a key that is none of these."""
        pairs, allowed = tails.view("<u2").reshape(-1, 4), self._allowed.reshape(4, -1)
        matches = allowed[0].take(pairs[:, 0])
        for pair in (1, 2, 3):
            matches &= allowed[pair].take(pairs[:, pair])
        return np.asarray((matches == 0) & (tails.view(np.uint8)[7::8] == ord('"')))


def blank_numbers(codes: Codes, kept: Keys) -> tuple[Codes, Ints] | None:
    """Blank the digits of each member that is a number without a sign, unless its key is among `kept`.

    Also return where events begin: at each brace that a key follows and none precedes. This does not know where
    strings are, so both are guesses until they have been parsed. None if the text cannot be events.
    """
    blanked, events = np.empty_like(codes), []
    blanked[:MARGIN] = blanked[-MARGIN:] = ord(" ")
    for begin in range(0, len(codes) - 2 * MARGIN, _CACHED_BYTES):
        window = codes[begin : begin + _CACHED_BYTES + 2 * MARGIN]
        digit = window - np.uint8(ord("0")) < 10
        colons, braces = _find_marks(window, digit)
        stays = _outside_numbers(window, digit, colons.compress(kept.others(words_of(window)[colons - 8])))
        inner = slice(MARGIN, len(window) - MARGIN)
        np.multiply(stays[inner], window[inner], out=blanked[begin:][inner])
        before = window.take(braces - 1 - (window.take(braces - 1) == ord(" ")))
        opens = (window.take(braces + 1) <= ord('"')) & (before != ord(":"))
        events.append(braces.compress(opens & (braces >= inner.start) & (braces < inner.stop)) + begin)
        if len(events[-1]) * _LEAST_EVENT_BYTES > len(window) or not window.min():
            return None
    return blanked, np.concatenate(events)


def _find_marks(codes: Codes, digit: Flags) -> tuple[Ints, Ints]:
    """The colons that a digit soon follows, and the opening braces. The first and last eight bytes are left out."""
    wanted = digit[9:-7] | digit[10:-6]
    wanted &= codes[8:-8] == ord(":")
    wanted |= codes[8:-8] == ord("{")
    at = wanted.nonzero()[0]
    at += 8
    colon = codes.take(at) == ord(":")
    return at.compress(colon), at.compress(~colon)


def _outside_numbers(codes: Codes, digit: Flags, colons: Ints) -> Codes:
    """0 for each digit of the numbers after these colons, and 1 for all other bytes."""
    starts = colons + 1
    starts += codes.take(starts) == ord(" ")
    # A leading zero is invalid, and must stay to be seen.
    first = codes.take(starts) - np.uint8(ord("0"))
    starts = starts.compress((first < 10) & ((first > 0) | ~digit[1:].take(starts)))
    # With a bit for each byte, adding one at a number's start carries through all of it.
    digits = np.packbits(digit, bitorder="little").view("<u8")
    numbers = digits | np.packbits(codes == ord("."), bitorder="little").view("<u8")
    ones = np.zeros(len(digits) * 8, np.uint8)
    np.add.at(ones, starts >> 3, np.uint8(1) << (starts & 7).astype(np.uint8))
    sums = numbers + ones.view("<u8")
    sums[1:] += sums[:-1] < numbers[:-1]
    return np.unpackbits((~((sums ^ numbers) & digits)).view(np.uint8), bitorder="little")


def read_digits(words: Words, ends: Ints, lengths: Ints) -> Ints:
    """The whole numbers that end before `ends`. One of no digits is 0."""
    total = np.zeros(len(ends), np.int64)
    for done in range(0, int(lengths.max(initial=0)), 8):
        value = words[ends - (done + 8)] & _LAST_DIGITS.take(lengths - done, mode="clip")
        # Neighbours are joined into numbers of two, four and eight digits.
        value = (value * np.uint64(10 << 8 | 1) >> np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
        value = (value * np.uint64(100 << 16 | 1) >> np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
        value = value * np.uint64(10_000 << 32 | 1) >> np.uint64(32)
        total += value.view(np.int64) * 10**done
    return total
