"""Finds the events of equal text. NumPy does that without the interpreter's lock."""

from __future__ import annotations

import numpy as np

from stepscope.readers.skeletons.digits import Codes
from stepscope.trace.intervals import Ints

_CHUNK = 64
_FIRST_BYTES = (np.tri(_CHUNK, dtype=np.uint8) * 255).view(np.uint64)
"""Row n keeps the first n + 1 bytes of a chunk."""
_ODD = np.uint64(0x9E3779B97F4A7C15)


def find_equals(codes: Codes, starts: Ints, ends: Ints) -> tuple[list[bytes], Ints]:
    """The texts of stretches of padded text, nearly always once each, and each stretch's index among them.

    No stretch may end with a zero byte.
    """
    lengths = ends - starts
    chunks, rest = np.divmod(lengths - 1, _CHUNK)
    order = np.argsort(chunks.astype(np.min_scalar_type(chunks.max())), kind="stable")
    factors = np.cumprod(np.full((chunks.max() + 1) * _CHUNK // 8, _ODD))
    texts: list[bytes] = []
    equal = np.empty(len(starts), np.int64)
    for rows in np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1):
        width = (chunks[rows[0]] + 1) * _CHUNK
        windows = np.ndarray((len(codes) - width + 1,), f"V{width}", codes, strides=(1,))
        words = windows[starts[rows]].view(np.uint64).reshape(len(rows), -1)
        words[:, -_CHUNK // 8 :] &= _FIRST_BYTES.take(rest[rows], 0)
        guess = _same(words @ factors[: width // 8] + lengths[rows].view(np.uint64))
        wrong = np.flatnonzero(words != words.take(guess, 0)) // (width // 8)
        guess[wrong] = wrong
        distinct = guess == np.arange(len(rows))
        equal[rows] = distinct.cumsum().take(guess) + (len(texts) - 1)
        texts += words[distinct].view(f"S{width}").ravel().tolist()
    return texts, equal


def _same(keys: np.ndarray) -> Ints:
    """For each key the index of one of its equals, which is the same for them all."""
    order = np.argsort(keys)
    ranked = keys[order]
    opens = np.arange(len(keys))
    opens[1:] *= ranked[1:] != ranked[:-1]
    same = np.empty_like(order)
    same[order] = order[np.maximum.accumulate(opens)]
    return same
