"""Which runs of tiny operators are a loop that could be replaced, and how much of their time that would return."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stepscope.analysis.hostcode.figures import Pause
from stepscope.analysis.hostcode.frames import Frames
from stepscope.analysis.hostcode.ranges import Ranges
from stepscope.analysis.timeline import HostActivity
from stepscope.trace.intervals import Ints, Spans

_LEAST_CALLS, _LEAST_TURNS, _IN_TURNS = 400, 100, 0.8
"""In a step. A small model has as many calls, but most of their names come less often."""
_MOST_FOR_A_LAYER = 16
"""Calls for each weight or module. A loop comes back to the same few, and a deep model goes on to others."""
_GAPS_IN_A_CALL = 2
"""Dispatching and recording an operator takes about as long as the Python before it. What takes longer computes."""


class LoopSite(NamedTuple):
    phase: str
    spans: Spans
    calls: dict[str, float]
    """In a step, by operator."""
    calling: float
    """The share of `spans` that goes into calling."""


def loop_sites(ranges: Ranges, host: HostActivity, bounds: Spans, least: float, steps: int) -> list[LoopSite]:
    """One for a phase at most. An optimizer's loop is the framework's own."""
    loops, found = ranges.tiny_loops, []
    if loops is None or len(loops.rows) < _LEAST_CALLS * steps:
        return []
    for phase, own in host.phases.items():
        site = (loops.called & own & bounds) - ranges.scalar_loops
        if phase in ("data", "optimizer") or site.total < least:
            continue
        rows = loops.rows[site.holds(ranges.host.start[loops.rows])]
        name, texts = ranges.host.numbered(lambda sort: sort.name, rows)
        calls = {texts[index]: count / steps for index, count in enumerate(np.bincount(name).tolist()) if count}
        in_turns = sum(count for count in calls.values() if count >= _LEAST_TURNS)
        layers = _layers(ranges, site, loops.derived & bounds if phase == "forward" else Spans.of(), steps)
        if in_turns >= max(_LEAST_CALLS, _IN_TURNS * sum(calls.values()), _MOST_FOR_A_LAYER * layers):
            found.append(LoopSite(phase, site, calls, _calling(ranges, site, rows)))
    return found


def _layers(ranges: Ranges, site: Spans, backward: Spans, steps: int) -> float:
    host = ranges.host
    weights = backward.holds(host.start[host.rows(lambda sort: sort.name == "torch::autograd::AccumulateGrad")]).sum()
    modules = host.rows(lambda sort: sort.kind == "module" or sort.name.startswith("nn.Module: "))
    return max(float(weights) / steps, len(np.unique(host.sort[modules[site.holds(host.start[modules])]])))


def _calling(ranges: Ranges, site: Spans, rows: Ints) -> float:
    between = (site - ranges.host.spans(rows)).total
    recorded = int(site.holds(ranges.work_starts).sum())
    return min(between * (1 + _GAPS_IN_A_CALL * recorded / len(rows)) / site.total, 1)


def as_loop(pause: Pause, loop: LoopSite, frames: Frames, ranges: Ranges, bounds: Spans) -> Pause:
    assert ranges.tiny_loops is not None
    site, calls = loop.spans, loop.calls
    frequent = tuple(name for name in sorted(calls, key=lambda name: -calls[name]) if calls[name] >= _LEAST_TURNS)
    doing = ", ".join(frequent[:3])
    holder, longest = frames.holder(site, with_callees=True), (site.ends - site.starts).argmax()
    around = ranges.around(int(site.starts[longest]), int(site.ends[longest]) - 1)
    function = holder.where if holder else None
    backward = (ranges.tiny_loops.derived & bounds).total / pause.steps if pause.phase == "forward" else 0.0
    return replace(
        pause,
        ns=pause.ns + backward,
        where=function or f"a loop over {doing}" + (f", in {around}" if around else ""),
        named=function is not None,
        inflated=True,
        doing=doing,
        calls=round(sum(calls.values())),
        backward_ns=backward,
        operators=frequent,
        calling=loop.calling,
    )
