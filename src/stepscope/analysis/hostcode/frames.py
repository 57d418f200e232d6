"""Names the user's function behind a set of time, in a trace with Python stacks."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from stepscope.analysis.arrays import HostEvents
from stepscope.analysis.hostcode.sorts import HOST_LIBRARIES, SAVES, located
from stepscope.trace.frames import FRAME, is_plumbing
from stepscope.trace.intervals import Ints, Spans

_OF_TORCH = r"^(nn\.Module: |<built-in method \w+ of (Tensor|type|torch|PyCapsule))"


class Holder(NamedTuple):
    where: str | None
    """None if the time is the framework's own, or the profiler's."""
    doing: str | None
    calls: int
    """How many Python calls were recorded in that time."""
    spans: Spans | None = None
    """The part of that time that lies in the function."""


class Frames:
    def __init__(self, host: HostEvents, threads: set[str | None]) -> None:
        rows = host.rows(lambda sort: sort.kind == "python" and sort.thread in threads)
        self._start, self._length = host.start[rows], host.end[rows] - host.start[rows]
        self._name, self._texts = host.numbered(lambda sort: sort.name, rows)

    def holder(self, spans: Spans, *, with_callees: bool = False) -> Holder | None:
        """The innermost function of the user's that holds over half of `spans`. None if no frame does.

        `with_callees` if it answers for the framework's code that it calls."""
        inside = spans.within(self._start, self._start + self._length)
        rows = np.flatnonzero(inside)
        keys, name = np.unique(self._name[rows], return_inverse=True)
        held, lengths = np.bincount(name, inside[rows]), np.bincount(name, self._length[rows])
        texts = [self._texts[key] for key in keys.tolist()]
        chain = [int(index) for index in np.argsort(lengths, kind="stable") if 2 * held[index] > spans.total]
        own = [(index, frame) for index in chain if (frame := _users(texts[index]))]
        calls = self.calls(spans)
        if not own:
            return Holder(None, None, calls) if chain else None
        (innermost, frame), below = own[0], lengths < lengths[own[0][0]]
        below &= lengths / np.bincount(name) < lengths[innermost] / (name == innermost).sum()
        framework = np.array([_is_framework(text) for text in texts]) & below
        answers = with_callees or any(re.search(SAVES, texts[index]) for index in chain)
        in_framework = spans & self._spans(rows[framework[name]])
        if not answers and 2 * in_framework.total > spans.total:
            return Holder(None, None, calls)
        outward = chain[chain.index(innermost) + 1 :]
        caller = _users(texts[outward[0]]) if outward else None
        where = located(frame[3], frame[1], int(frame[2]), caller and located(caller[3], caller[1], int(caller[2])))
        doing = _plain(texts[chain[0]]) if chain[0] != innermost else None
        return Holder(where, doing, calls, spans & self._spans(rows[name == innermost]))

    def calls(self, spans: Spans) -> int:
        return int(spans.holds(self._start[self._length > 0]).sum())

    def _spans(self, rows: Ints) -> Spans:
        return Spans.of(self._start[rows], self._start[rows] + self._length[rows])


def _users(text: str) -> re.Match[str] | None:
    frame = re.match(FRAME, text)
    if frame is None or is_plumbing(frame[1]) or frame[3].endswith(("comp>", "<genexpr>")):
        return None
    path = re.sub(r".*(-packages|/lib/python[\d.]+)/", "", frame[1])
    return None if re.split(r"[/.]", path)[0] in HOST_LIBRARIES else frame


def _is_framework(text: str) -> bool:
    frame = re.match(FRAME, text)
    return is_plumbing(frame[1]) if frame else bool(re.match(_OF_TORCH, text))


def _plain(text: str) -> str:
    frame = re.match(FRAME, text)
    return f"{frame[3]} of {frame[1]}" if frame else re.sub(r"^<built-in \w+ (\w+).*", r"\1", text)
