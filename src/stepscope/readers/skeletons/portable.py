"""Scans with NumPy, where scan.c has not been built."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from stepscope.readers.skeletons.digits import MARGIN, Keys, blank_numbers, padded, read_digits, words_of
from stepscope.readers.skeletons.scan import MOST_DIGITS, SPACE, Scan, Scanner
from stepscope.readers.skeletons.texts import find_equals
from stepscope.trace.intervals import Ints


def portable_scanner(kept: Iterable[str]) -> Scanner:
    """Numbers under the keys `kept` stay in the skeletons."""
    return functools.partial(_scan, Keys(kept))


def _scan(kept: Keys, text: bytes, end: int) -> Scan | None:
    codes = padded(memoryview(text)[:end])
    codes[MARGIN + end] = ord(",")
    if (guessed := blank_numbers(codes, kept)) is None:
        return None
    blanked, starts = guessed
    if not len(starts) or text[: starts[0] - MARGIN].strip(SPACE):
        return None
    # These still have a blank for each digit.
    texts, text_of = find_equals(blanked, starts, np.append(starts[1:], MARGIN + end + 1))
    joined = np.frombuffer(b"".join(texts), np.uint8)
    begins = np.cumsum([0, *map(len, texts)])
    shown = joined != 0
    firsts, ends = (np.flatnonzero(shown[1:] != shown[:-1]) + 1).reshape(-1, 2).T
    earlier, lengths = np.searchsorted(firsts, begins), ends - firsts

    def read(events: Ints, blanks: Ints) -> tuple[Ints, Ints]:
        own = text_of.take(events)
        run = earlier.take(own) + blanks
        digits, at = lengths.take(run), starts.take(events) + ends.take(run) - begins.take(own)
        return read_digits(words_of(codes), at, np.minimum(digits, MOST_DIGITS)), digits

    shown[firsts] = True
    whole, cuts = joined[shown].tobytes(), begins - np.append(0, (lengths - 1).cumsum()).take(earlier)
    return Scan([whole[begin:end].rstrip(SPACE) for begin, end in itertools.pairwise(cuts.tolist())], text_of, read)
