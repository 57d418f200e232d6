"""A device's own time, and the moments at which it and the host wait for one another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepscope.analysis.arrays import Arrays
from stepscope.analysis.gaps.events import LATENCY_NS, Calls, Work
from stepscope.analysis.gaps.path import with_blocked_launches, with_frees, with_silent_waits
from stepscope.analysis.gaps.syncs import find_syncs
from stepscope.model.ledger import CATEGORIES
from stepscope.trace.intervals import Ints, Spans, listed
from stepscope.trace.nesting import pick

_LONGEST_GAPS, _EVENLY = 128, 64
"""How many of a step's launches are linked to their work: where the device waited longest, and where it may come to."""
_USUAL_PAUSE_NS = 1_500
"""Between two queued kernels, in a trace that has none to measure."""


@dataclass(frozen=True)
class DeviceLane:
    """Pieces are disjoint and sorted. Links are by time."""

    start: Ints
    end: Ints
    row: Ints
    """The work that each piece is, or comes before."""
    category: Ints
    launches: tuple[Ints, Ints, Ints]
    """When the host launched, when that work began, and the usual time between the two."""
    syncs: Ints
    """When work that the host awaited was done."""
    host_waits: Spans
    unseen_waits: Spans


def device_lane(arrays: Arrays, calls: Calls, work: Work, held: Spans) -> DeviceLane:
    """`held` is the time in which the device waited for a collective."""
    syncs = with_frees(calls, work, find_syncs(calls, work))
    blocked = with_blocked_launches(calls, work, syncs)
    silent = with_silent_waits(calls, work, blocked, arrays.phases.spans("data"), int(arrays.steps.end[-1]))
    waited = blocked.awaited >= 0
    woken = np.minimum(pick(work.end, blocked.awaited), blocked.end)
    host_waits = Spans.of(blocked.start[waited], woken[waited])
    # A full queue holds the host, but never the device, so only real synchronisations are linked.
    linked = waited & (listed(blocked.row, syncs.row) | (pick(work.launch, blocked.awaited) == blocked.row))
    quiet = silent.row < 0
    unseen, woken = Spans.of(silent.start[quiet], silent.end[quiet]) - host_waits, woken[linked]
    if not calls.of_kind("operator").any():  # with operators, a silent host is more likely to be running Python
        woken = np.r_[woken, silent.end[quiet]]

    # Of work that runs side by side, the first has the time.
    rows = np.flatnonzero(~work.of_kind("collective"))
    reach = np.maximum.accumulate(work.end[rows])
    opens = np.r_[work.start[rows[:1]], reach[:-1]]
    start = np.maximum(work.start[rows], opens)
    # A gap is the device's own if the work after it was queued already, and no collective held it up.
    since = np.maximum(opens, pick(held.ends, held.starts.searchsorted(start) - 1)).clip(max=start)
    launch = work.launch[rows]
    late = (launch >= 0) & (work.issued[rows] > since) & (launch != np.r_[-1, launch[:-1]])
    gap = start - since
    queued = gap[~late & (gap > 0) & (gap <= LATENCY_NS)]
    pause = np.where(late, np.minimum(gap, int(np.median(queued)) if len(queued) else _USUAL_PAUSE_NS), gap)
    gap_category = np.where(pause > LATENCY_NS, CATEGORIES.index("unknown"), CATEGORIES.index("between_kernels"))

    steps = len(arrays.steps.id)
    chosen = np.concatenate(
        (
            rows[np.argsort(-gap * late)[: _LONGEST_GAPS * steps]],
            rows[:: max(len(rows) // (_EVENLY * steps), 1)],
            np.flatnonzero(work.of_kind("collective")),
            blocked.awaited[linked],
            np.searchsorted(work.start, woken).clip(max=len(work.start) - 1),
            work.last_ended(arrays.steps.end),
        )
    )
    chosen = np.unique(chosen[pick(work.launch, chosen) >= 0])
    delay = (work.start - work.issued)[rows[late]]
    usual = min(int(np.median(delay)), LATENCY_NS) if len(delay) else 0
    return DeviceLane(
        start=np.column_stack((start - pause, start)).ravel(),
        end=np.column_stack((start, reach)).ravel(),
        row=rows.repeat(2),
        category=np.column_stack((gap_category, arrays.device.family[rows])).ravel(),
        # A nanosecond sooner, so that no two moments can wait for one another.
        launches=(work.issued[chosen] - 1, work.start[chosen], np.minimum((work.start - work.issued)[chosen], usual)),
        syncs=woken,
        host_waits=host_waits,
        unseen_waits=unseen,
    )
