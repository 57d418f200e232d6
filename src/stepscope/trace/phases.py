"""Works out which phase the training thread was in at each moment."""

from __future__ import annotations

import numpy as np

from stepscope.trace.host import HostArrays
from stepscope.trace.intervals import Flags, Ints, Spans, listed
from stepscope.trace.nesting import climb


def find_phases(host: HostArrays, parent: Ints, training: Flags, step_starts: Ints, loading: Spans) -> dict[str, Spans]:
    """Return disjoint spans for data, backward, forward and optimizer, in this order of precedence.

    A module that transforms samples is data, recomputation is backward, and an optimizer's closure is
    forward and backward. Where no range declares forward or backward, each runs from its first
    operator to its last. `loading` is data that no range declares.
    """
    operator = host.is_kind("operator")
    data = host.spans(training & host.has_role("data")) | loading
    optimizer = host.spans(training & host.has_role("optimizer"))
    declared_forward = host.spans(training & host.has_role("forward"))
    declared_backward = host.spans(training & host.has_role("backward") & ~operator)
    backward_operators = host.spans(host.has_role("backward") & operator)
    forward_rows = _forward_operators(host, parent, training & operator, backward_operators, data | optimizer)
    forward_operators = host.spans(forward_rows)

    fixed = data | optimizer | Spans.of(step_starts, step_starts + 1)
    forward, backward = declared_forward | forward_operators, declared_backward | backward_operators
    if not len(declared_backward):
        backward = backward.bridged(fixed | (forward - backward))
    if not len(declared_forward):
        forward = forward.bridged(fixed | backward)
    return {
        "data": data,
        "backward": backward - data,
        "forward": forward - data - backward,
        "optimizer": optimizer - data - backward - forward,
    }


def _forward_operators(host: HostArrays, parent: Ints, candidates: Flags, backward: Spans, others: Spans) -> Ints:
    """The outermost operators around those that backward later differentiates."""
    differentiated = host.sequence[host.has_role("backward") & (host.sequence >= 0)]
    rows = np.flatnonzero(candidates & (host.sequence >= 0))
    rows = rows[listed(host.sequence[rows], differentiated) & ~backward.holds(host.start[rows])]
    # Operators that add nothing to the graph carry the number of the next one that does.
    _, from_the_end = np.unique(host.sequence[rows][::-1], return_index=True)
    # A compiled region is an operator too, and may hold the whole step.
    begins = (backward | others).starts
    encloses = host.is_kind("operator")
    operators = np.flatnonzero(encloses)
    encloses[operators] = begins.searchsorted(host.end[operators]) <= begins.searchsorted(
        host.start[operators], "right"
    )
    return climb(parent, encloses[parent])[rows[::-1][from_the_end]]
