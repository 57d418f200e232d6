"""Finds Python loops over operators so small that calling them is nearly all of their time. Only for CPUs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepscope.analysis.arrays import HostEvents
from stepscope.trace.intervals import Ints, Spans, locate

_MOST_EACH_NS, _MOST_MEAN_NS = 150_000, 40_000
"""Of an operator, with what recording adds. The first also bounds the Python between two."""
_LEAST_IN_A_ROW = 50


class Loops(NamedTuple):
    called: Spans
    """Runs of operators that Python calls."""
    derived: Spans
    """Runs of autograd's nodes, which such a loop leaves for backward."""
    rows: Ints
    """The outermost operators in `called`, sorted by start."""


def find_loops(host: HostEvents, work: Ints) -> Loops:
    """`work` is the rows of operators, sorted by start."""
    ends = host.end[work]
    rows = work[host.start[work] >= np.r_[host.start[work[:1]], np.maximum.accumulate(ends)[:-1]]]
    rows = rows[host.end[rows] - host.start[rows] <= _MOST_EACH_NS]
    start, end = host.start[rows], host.end[rows]
    nodes = host.rows(lambda sort: sort.name.startswith("autograd::engine"))
    nodes = nodes[np.argsort(host.start[nodes], kind="stable")]
    node = locate(host.start[nodes], host.end[nodes], start)
    # A loop in a hook or a custom Function lies within one node.
    called = (node < 0) | (np.bincount(node + 1)[node + 1] >= _LEAST_IN_A_ROW)
    opens = np.r_[True, (start[1:] - end[:-1] > _MOST_EACH_NS) | (called[1:] != called[:-1])][: len(rows)]
    run = np.cumsum(opens) - 1
    count = np.bincount(run)
    tiny = (count >= _LEAST_IN_A_ROW) & (np.bincount(run, end - start) <= _MOST_MEAN_NS * count)
    first, last = start[opens], end[np.cumsum(count) - 1]
    own, derived = tiny & called[opens], tiny & ~called[opens]
    return Loops(Spans.of(first[own], last[own]), Spans.of(first[derived], last[derived]), rows[own[run]])
