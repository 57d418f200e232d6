"""From something that comes once in each step to the steps' edges, above all at the two ends of the trace."""

from __future__ import annotations

import numpy as np

from stepscope.trace.intervals import Ints
from stepscope.trace.steps.sequence import SLACK, Sequence
from stepscope.trace.steps.tiling import COMPLETE, CUT_OFF, WARM_UP, Tiles, lacks_its_start, tile_ranges


def ending_with(origin: str, anchor: Ints, number: Ints, start: Ints, end: Ints, events: Sequence) -> Tiles:
    """Steps that each end with one of these ranges. The first reaches back to what the others begin with."""
    tiles = tile_ranges(origin, anchor, number, start, end)
    if len(start) < 2 or not len(events):
        return tiles
    begun, ended = events.before(start), events.before(tiles.end)
    usual, lead = np.median(np.diff(ended)), np.median(begun[1:] - ended[:-1])
    first = 0 if begun[0] <= (1 + SLACK) * lead else _after_start_up(events, begun[0], ended[0], begun[1])
    # The wait before a step's first event leaves no trace, so only time can show that the first step has it.
    waits = (np.minimum(events.start.take(ended[:-1], mode="clip"), start[1:]) - tiles.end[:-1]).clip(0)
    seen = min(events.start.take(first, mode="clip"), start[0])
    waited = np.clip(seen - events.opens, 0, waits.max()) if first == 0 else 0
    tiles.start[0] = seen - waited
    unseen = np.median(waits) - waited
    if begun[0] - first < lead:
        unseen = max(unseen, (start - tiles.start)[1:].min() - (start[0] - tiles.start[0]))
    if begun[0] - first < lead - SLACK * usual or lacks_its_start(float(unseen), tiles):
        tiles.state[0] = CUT_OFF
    else:
        is_longest = (tiles.end - tiles.start).argmax() == 0
        tiles.state[0] = WARM_UP if is_longest and begun[0] - first > lead + SLACK * usual else COMPLETE
    return tiles


def _after_start_up(events: Sequence, begun: int, ended: int, next_begun: int) -> int:
    """The position of the event that is to the first range what the second step's first event is to the second."""
    lead = events.key[ended:next_begun]
    if not len(lead):
        return begun
    alike = np.flatnonzero(events.key[:begun] == lead[0])[-(lead == lead[0]).sum() :]
    return int(alike[0]) if len(alike) else begun


def cut_at(origin: str, anchor: Ints, cuts: Ints, events: Sequence) -> Tiles:
    """Steps that meet before these positions in the sequence. A trace of whole cycles is cut as it begins and ends."""
    head, tail = cuts[0], len(events) - cuts[-1]
    usual = float(np.median(np.diff(cuts)))
    slack = SLACK * usual
    whole_cycles = abs(head + tail - usual) <= slack
    if whole_cycles or abs(tail - usual) <= slack:
        # The others are then cut as far behind their anchors as the last, or before the next anchor.
        cuts = np.append(np.minimum(cuts[:-1] + tail, cuts[1:]), len(events))
    elif head <= slack:
        anchor, cuts = anchor[1:], cuts[1:]
    reach = np.maximum.accumulate(events.end)[cuts - 1]
    end = np.minimum(reach, np.append(events.start, reach[-1])[cuts])
    end[-1] = max(end[-1], events.closes) if whole_cycles else end[-1]
    return ending_with(origin, anchor, np.arange(len(cuts)), end, end, events)
